"""A run of a user's subclass is opened with that class or refused, and never as the class that it came from."""

import pytest
import tiny

import memdet
from memdet.cli import main
from memdet.runs import own_class

CONFIG = """
from memdet.config import load_preset
from memdet.models import model_class


class Choosy(model_class({family!r})):
    def __init__(self, most, **arguments):
        super().__init__(**arguments)
        self.most = most

    def detect(self, images, execution):
        (found,) = super().detect(images, execution)
        return [found[: self.most]]


preset = load_preset({preset!r})
model, dataloader, train = preset.model, preset.dataloader, preset.train
optimizer, lr_multiplier = preset.optimizer, preset.lr_multiplier
model._target_, model.most = Choosy, 2
"""


@pytest.mark.parametrize("family", ["vitdet", "yolos"])
def test_a_subclass_is_used_where_it_is_known_and_named_where_it_is_not(family, tmp_path, no_report, capsys):
    run, data = tmp_path / "run", tiny.scenes(tmp_path / "data", train=2, val=1)
    changes = {"train.max_iter": 1, "train.freeze_blocks": 0} | ({"model.masks": False} if family == "vitdet" else {})
    selection = tiny.selection(family, data, run, changes, batch_size=1)
    (tmp_path / "mine.py").write_text(CONFIG.format(family=family, preset=selection.pop("preset")), encoding="utf-8")

    memdet.train(config_file=tmp_path / "mine.py", **selection)

    before_the_first_step = (run / "log.txt").read_text(encoding="utf-8").partition("loss")[0]
    assert "mine.Choosy is a class of your own" in before_the_first_step
    image = tiny.sample(0).image
    assert len(memdet.Detector.load(run, device="cpu").predict(image, threshold=0)) == 2

    del own_class._trained_here["mine.Choosy"]  # as in a new process
    capsys.readouterr()
    export = ["export", run, "--format=onnx", "--output", tmp_path]
    score = ["train", "--eval-only", "--weights", run, "--data", data, "--output", tmp_path / "scores"]
    for command in (["predict", run, data], ["eval", run], export, score, ["train", "--resume", "--output", run]):
        assert main(list(map(str, command))) == 2
        assert "mine.Choosy" in capsys.readouterr().err

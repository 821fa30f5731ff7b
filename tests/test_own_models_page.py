"""The examples of docs/own-models.md, as they stand there, for one step at a small size and from random weights."""

import shutil
import sys
from pathlib import Path

import pytest
import tiny
from test_docs import blocks, commands

from memdet.cli import main
from memdet.config.selection import Selection

PAGE = "docs/own-models.md"
MOST_LINES = 29


def test_each_example_fits_a_screen():
    assert max(len(block.splitlines()) for block in blocks(PAGE, ("python",))) <= MOST_LINES


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch, no_report):
    pytest.importorskip("timm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "counting", raising=False)
    tiny.scenes(Path("path/to/dataset"), train=2, val=1)
    Path("photos").mkdir()
    shutil.copy("path/to/dataset/val/0001.jpg", "photos")
    real_changes = Selection.changes

    def changes(selection):
        small = {"train.max_iter": 1, "train.image_size": 64, "train.init_checkpoint": "none"}
        small |= {"dataloader.train.total_batch_size": 1, "dataloader.train.num_workers": 0}
        if selection.preset == "counting":
            small |= {f"model.{name}": value for name, value in tiny.VITDET.items()}
        if selection.preset == "faster_rcnn":
            small["train.checkpointing"] = "none"
        return real_changes(selection) | small

    monkeypatch.setattr(Selection, "changes", changes)
    *files, program = blocks(PAGE, ("python",))
    for code in files:
        name = code.splitlines()[0].removeprefix("# ")
        Path(name).write_text(code, encoding="utf-8")
    for words in commands(PAGE):
        assert main(words) == 0, words

    assert "loss_count" in Path("output/counting/metrics.json").read_text(encoding="utf-8")
    assert "loss_rpn_box_reg" in Path("output/faster_rcnn/metrics.json").read_text(encoding="utf-8")
    assert "backbone: timm/resnet18" in Path("output/resnet/config.yaml").read_text(encoding="utf-8")
    names = {}
    exec(program, names)
    assert type(names["detector"].model).__name__ == "CountingViTDet"

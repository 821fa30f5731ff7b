"""Configs written for detectron2, as far as they can be handled without it."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import memdet
from memdet.cli import main
from memdet.config.selection import Selection
from memdet.errors import ConfigError
from memdet.jobs.resolve import resolve

THEIRS = """
import torch
from memdet.config import LazyCall as L

class Heads(torch.nn.Module):
    def __init__(self, *, num_classes, sizes=800, test_nms_thresh=0.5): ...

class Model(Heads):
    def __init__(self, *, depth=50, **rest): ...

def loader(dataset, total_batch_size, aspect_ratio_grouping=True, **rest): ...

model = L(Model)(num_classes=80, sizes=800)
dataloader = dict(train=L(loader)(dataset=None, total_batch_size=16))
optimizer = L(torch.optim.SGD)(params=L(list)(), lr=0.02)
lr_multiplier = L(float)()
train = dict(
    output_dir="./output", init_checkpoint="", max_iter=90000, amp=dict(enabled=False), ddp=dict(), eval_period=5000,
    checkpointer=dict(period=500, max_to_keep=100), device="cuda", wandb=True,
)
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text(THEIRS, encoding="utf-8")
    return lambda *overrides, **flags: resolve(Selection(config_file="theirs.py", overrides=overrides, **flags))


@pytest.fixture
def fake_detectron2(tmp_path, monkeypatch):
    """Put a package of this name, with this text, in the place of any real one. None stands for no package."""

    def loaded():
        return [name for name in sys.modules if name.startswith(("detectron2", "memdet.jobs.detectron2.job"))]

    def refuse(name, *_):
        if name == "detectron2":
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)

    def install(text):
        if text is None:
            monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=refuse), *sys.meta_path])
            return
        (tmp_path / "site/detectron2").mkdir(parents=True)
        (tmp_path / "site/detectron2/__init__.py").write_text(text, encoding="utf-8")
        (tmp_path / "site/detectron2/modeling.py").touch()
        monkeypatch.syspath_prepend(tmp_path / "site")

    real = {name: sys.modules.pop(name) for name in loaded()}
    yield install
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(real)


def test_their_values_are_kept_and_another_batch_rescales_nothing(theirs, notes):
    resolved = theirs(batch_size=4, gpu=12)
    settings = resolved.settings
    assert (settings.total_batch_size, settings.max_iter, resolved.config.optimizer.lr) == (4, 90000, 0.02)
    assert (settings.amp, settings.device, settings.init_checkpoint) == (False, "cuda", "none")
    assert (settings.eval_period, settings.checkpoint_period, settings.checkpoints_kept) == (5000, 500, 100)
    assert (settings.gpu, settings.micro_batch_size, settings.clip_grad_norm) == ("12", None, None)
    said = " ".join(notes)
    assert (
        resolved.is_detectron2
        and "reads train.wandb." in said
        and "never rescaled" in said
        and "--micro-batch 4" in said
    )


def test_an_argument_that_the_config_leaves_at_its_default_can_be_set(theirs):
    given = "model.depth=101", "model.test_nms_thresh=0.3", "model.sizes=[640,800]", "dataloader.train.pin_memory=True"
    config = theirs(*given, "optimizer.nesterov=True").config
    assert (config.model.depth, config.model.test_nms_thresh, config.model.sizes) == (101, 0.3, [640, 800])
    assert config.optimizer.nesterov and config.dataloader.train.pin_memory


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.test_nms_tresh=0.3", "Did you mean 'model.test_nms_thresh'"),
        ("dataloader.train.batch_size=2", "Did you mean 'dataloader.train.total_batch_size'"),
        ("dataloader.train.aspect_ratio_groupin=False", "Did you mean 'dataloader.train.aspect_ratio_grouping'"),
        ("train.max_iters=2", "Did you mean 'train.max_iter'"),
        ("model.num_classes=many", "takes a number"),
        ("train.tile_size=512", "For tiles, use a --preset"),
        ("train.image_size=512", "augmentations of dataloader.train.mapper"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(theirs, override, message):
    with pytest.raises(ConfigError, match=message):
        theirs(override)


def test_a_folder_with_a_run_of_their_script_is_not_written_to(theirs):
    assert Path(theirs().config.train.output_dir) == Path("output")
    Path("output").mkdir()
    Path("output/config.yaml").write_text("train: {}", encoding="utf-8")
    assert Path(theirs().config.train.output_dir) == Path("output/memdet")


@pytest.mark.parametrize(
    ("package", "message"),
    [
        (None, "is not installed. Make an environment from memdet's environment.yml"),
        ("import torch\ntorch.jit.gone", "does not import on torch"),
        ("import a_library_of_its_own", "Install a_library_of_its_own"),
        ("", "install detectron2's main branch"),
    ],
)
def test_a_detectron2_that_cannot_serve_gets_one_message_with_the_fix(
    fake_detectron2, package, message, tmp_path, capsys
):
    fake_detectron2(package)
    (tmp_path / "theirs.py").write_text("from detectron2.modeling import ViT", encoding="utf-8")
    assert main(["train", "--config-file", str(tmp_path / "theirs.py")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "theirs.py, line 1" in line and message in line


def test_a_foreign_model_needs_detectron2_even_if_its_config_does_not_import_it(theirs, fake_detectron2):
    fake_detectron2(None)
    with pytest.raises(ConfigError, match="not one of memdet's, and this config needs detectron2"):
        memdet.plan(config_file="theirs.py")


def test_a_yacs_config_is_told_what_to_use(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text('_BASE_: "../Base.yaml"\nMODEL:\n  MASK_ON: True\n', encoding="utf-8")
    assert main(["train", "--config-file", str(tmp_path / "mine.yaml")]) == 2
    assert "is a yacs config" in capsys.readouterr().err


def test_a_registration_file_runs_once_and_reaches_the_modules_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "counted_runs.py").write_text("runs = []", encoding="utf-8")
    (tmp_path / "mine.py").write_text("import counted_runs\ncounted_runs.runs.append(1)", encoding="utf-8")
    for _ in range(2):
        resolve(Selection("vitdet_s", register=tmp_path / "mine.py"))
    assert sys.modules.pop("counted_runs").runs == [1]
    with pytest.raises(ConfigError, match=r"--register takes a \.py file"):
        resolve(Selection("demo", register=tmp_path / "gone.py"))


def test_only_its_jobs_and_the_check_of_its_exports_import_detectron2():
    package = Path(memdet.__file__).parent
    importers = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = (
                [each.name for each in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", "")]
            )
            if any(str(name).partition(".")[0] == "detectron2" for name in names):
                importers.add(path.relative_to(package).parent.as_posix())
    assert importers == {"jobs/detectron2", "exporters", "models/vitdet/templates"}

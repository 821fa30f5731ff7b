"""A user's model gets what memdet's own get, and its run is opened with its class or refused."""

import re
import sys
from dataclasses import replace

import own_detectors
import pytest
import tiny
import torch
import yaml
from run_checks import assert_identical, killed_at, weights
from saved_runs import photo

import memdet
from memdet.cli import main
from memdet.config import LazyCall, load_preset
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, InputError
from memdet.execution import DeviceProfile, Execution
from memdet.models.exporting import Exporter, exporter_for, onnx_exporter_for
from memdet.models.registry import BACKBONES, MODELS
from memdet.models.vitdet import ViTDet

REGISTER = ["--register", own_detectors.__file__]
TINY_VITDET = {f"model.{name}": value for name, value in tiny.VITDET.items()} | {"model.masks": False}

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("data"), train=4, val=1)


@pytest.fixture
def registries(monkeypatch):
    """Undo whatever a test registers or forgets."""
    for registry in (MODELS, BACKBONES):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))


def train(model, data, folder, overrides=None, **flags):
    common = {"train.max_iter": 2, "train.checkpointer.period": 1, "dataloader.train.num_workers": 0}
    flags = dict(image_size=64, batch_size=2, device="cpu", weights="none") | flags
    return memdet.train(model, data=data, output=folder, overrides=common | (overrides or {}), **flags).folder


def log_of(folder):
    return (folder / "log.txt").read_text(encoding="utf-8")


def record(folder):
    return yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))


def test_a_model_with_two_methods_plans_trains_resumes_predicts_and_exports(data, tmp_path):
    plan = memdet.plan("grid", gpu=12, data=data, batch_size=2)
    assert plan.fits and plan.micro_batch_size == 2

    changes = {"model.width": 4, "model.dropout": 0.5, "model.norm": True}
    whole = train("grid", data, tmp_path / "whole", changes)
    with killed_at(TrainStep, "update", 2):
        train("grid", data, tmp_path / "broken", changes)
    memdet.train(resume=True, output=tmp_path / "broken")
    assert_identical(tmp_path / "broken", whole)
    with pytest.raises(ConfigError, match=r"model\.dropout was 0\.5"):
        memdet.train(resume=True, output=whole, overrides={"model.dropout": 0.1})

    stored = record(whole)
    assert stored["family"] == "grid"
    assert stored["arguments"] == dict(
        num_classes=3, image_size=64, max_detections=100, width=4, norm=True, dropout=0.5, by_pass=False
    )
    detector = memdet.Detector.load(whole, device="cpu")
    rows, columns = (side // 16 for side in detector.model.input_size(*photo().size[::-1]))
    assert len(detector(photo(), threshold=0)) == rows * columns

    pytest.importorskip("onnxruntime")
    assert "gives 16 of the source model's 16 " in memdet.export(detector, "onnx", tmp_path / "grid.onnx").notes[0]


LOOSE = """
from __future__ import annotations

from dataclasses import dataclass

import memdet, own_detectors, torch, torchvision

@dataclass
class Limits:
    overlap: float = 0.5

class Loose(own_detectors.Grid):
    def __init__(
        self, num_classes: int, name: str = None, sizes: tuple[int] = ((8,), (16,)), act: type = torch.nn.GELU
    ):
        super().__init__(num_classes)
        self.sizes, self.act = sizes, act()

    def detect(self, images, execution):
        found = super().detect(images, execution)
        return [each[torchvision.ops.nms(each.boxes, each.scores, Limits().overlap).flip(0)] for each in found]

memdet.register_model("loose", Loose)
"""


def test_a_file_as_researchers_write_it_is_trained_opened_resumed_scored_and_exported(data, tmp_path, registries):
    """It has a dataclass, untrue annotations, a class and nested tuples as defaults, and unsorted detections."""
    file = tmp_path / "loose_model.py"
    file.write_text(LOOSE)
    run = train("loose", data, tmp_path / "run", {"model.sizes": [[4], [12]], "train.max_iter": 1}, register=file)
    memdet.train(resume=True, output=run, overrides={"train.max_iter": 2})
    detector = memdet.Detector.load(run, device="cpu")
    assert detector.model.sizes == [[4], [12]] and isinstance(detector.model.act, torch.nn.GELU)

    second = train(None, data, tmp_path / "second", {"train.max_iter": 1}, weights=run)
    assert record(second)["model"]["sizes"] == [[4], [12]]

    onnxruntime = pytest.importorskip("onnxruntime")
    (exported,) = memdet.export(detector, "onnx", tmp_path / "loose.onnx").files
    session = onnxruntime.InferenceSession(exported)
    image = torch.randint(0, 256, session.get_inputs()[0].shape, dtype=torch.uint8)
    (scores,) = session.run(["scores"], {"image": image.numpy()})
    assert len(set(scores)) > 1 and list(scores) == sorted(scores, reverse=True)


def test_a_users_model_takes_weights_whose_kind_no_preset_can_load(data, tmp_path):
    source = own_detectors.Grid(3).state_dict()
    torch.save(source, tmp_path / "model.pth")
    (tmp_path / "config.json").write_text('{"model_type": "rt_detr"}')
    run = train("grid", data, tmp_path / "run", {"train.max_iter": 1, "optimizer.lr": 1e-12}, weights=tmp_path)
    torch.testing.assert_close(weights(run), source)


def test_a_detect_that_counts_the_background_as_a_class_is_refused(data, tmp_path, registries):
    class FromOne(own_detectors.Grid):
        def detect(self, images, execution):
            found = super().detect(images, execution)
            return [replace(each, classes=torch.full_like(each.classes, 3)) for each in found]

    memdet.register_model("from_one", FromOne)
    with pytest.raises(InputError, match="the class 3, but the classes run from 0 to 2"):
        train("from_one", data, tmp_path, {"train.max_iter": 1})


def test_a_subclass_that_keeps_its_own_input_size_is_warned(data, tmp_path, registries):
    class Fixed(ViTDet):
        def __init__(self, num_classes):
            super().__init__(num_classes=num_classes, image_size=96, masks=False, **tiny.VITDET)

    memdet.register_model("fixed", Fixed)
    assert "trained at 64 pixels, but predicts at 96" in log_of(train("fixed", data, tmp_path, {"train.max_iter": 1}))


def test_a_subclass_with_its_own_detect_is_not_exported_as_the_familys_graph():
    class MoreLoss(ViTDet):
        pass

    same = MoreLoss(num_classes=3, **tiny.VITDET)
    assert type(onnx_exporter_for(same)) is type(exporter_for(same)) is not Exporter
    assert type(onnx_exporter_for(own_detectors.Counting(num_classes=3, **tiny.VITDET))) is Exporter


def test_a_named_submodule_is_recomputed_with_the_same_draws_and_statistics():
    def after_a_pass(recompute):
        torch.manual_seed(0)
        model = own_detectors.RecomputedGrid(3, norm=True, dropout=0.5)
        calls = []
        model.body[1].register_forward_pre_hook(lambda *_: calls.append(1))
        samples = [tiny.sample(3, seed=seed) for seed in (1, 2)]
        model.pass_losses(samples, [2], Execution(recompute=recompute))["loss_centres"].backward()
        return len(calls), model.state_dict(), [parameter.grad for parameter in model.parameters()]

    plain_calls, *plain = after_a_pass(frozenset())
    calls, *recomputed = after_a_pass(frozenset({"body"}))
    assert (plain_calls, calls) == (1, 2)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


def test_a_subclass_starts_from_a_run_and_each_command_opens_it_only_once_registered(
    data, tmp_path, registries, capsys
):
    first = train("vitdet_s", data, tmp_path / "first", TINY_VITDET | {"train.max_iter": 1})
    still = {"train.max_iter": 1, "optimizer.lr": 1e-12, "model.masks": False}
    run = train("counting", data, tmp_path / "run", still, weights=first)

    assert "start fresh: counter.weight, counter.bias." in log_of(run)
    kept = {name: tensor for name, tensor in weights(run).items() if not name.startswith("counter.")}
    torch.testing.assert_close(kept, weights(first))
    assert len(memdet.Detector.load(run, device="cpu")(photo(), threshold=0)) == 2
    plain_again = train("vitdet_s", data, tmp_path / "plain", still, weights=run)
    assert "no use for 2 of the file's tensors: counter." in log_of(plain_again)
    torch.testing.assert_close(weights(plain_again), kept)

    del MODELS.entries["counting"]  # as in a new process
    commands = [
        ["predict", run, data / "val"],
        ["eval", run],
        [
            "train",
            "--eval-only",
            "--weights",
            run,
            "--data",
            data,
            "--output",
            tmp_path / "scores",
            "model.masks=False",
        ],
        ["train", "--resume", "--output", run, "train.max_iter=2"],
    ]
    capsys.readouterr()
    for command in [*commands, ["export", run, "--format=onnx", "--output", tmp_path]]:
        assert main(list(map(str, command))) == 2
        assert re.search(r"--register FILE.*register_model\(\"counting\"", capsys.readouterr().err), command
    for command in commands:
        assert main([command[0], *REGISTER, *map(str, command[1:])]) == 0


def test_a_run_is_not_opened_with_another_class_of_its_name(data, tmp_path, registries):
    run = train("grid", data, tmp_path, {"train.max_iter": 1})
    memdet.register_model("grid", own_detectors.RecomputedGrid)
    with pytest.raises(InputError, match=r"trained as own_detectors\.Grid.*is own_detectors\.RecomputedGrid"):
        memdet.Detector.load(run)


def test_a_subclass_whose_run_stored_no_name_opens_once_it_is_registered(data, tmp_path, registries):
    run = train("counting", data, tmp_path, TINY_VITDET | {"train.max_iter": 1})
    (run / "config.yaml").write_text(yaml.safe_dump(record(run) | {"family": "vitdet"}), encoding="utf-8")

    assert type(memdet.Detector.load(run, device="cpu").model).__name__ == "Counting"
    memdet.train(resume=True, output=run, overrides={"train.max_iter": 2})
    assert record(run)["family"] == "counting"

    (run / "config.yaml").write_text(yaml.safe_dump(record(run) | {"family": "vitdet"}), encoding="utf-8")
    del MODELS.entries["counting"]
    with pytest.raises(InputError, match=r"own_detectors\.Counting.*--register FILE"):
        memdet.Detector.load(run)


def test_an_unregistered_class_or_an_argument_that_is_code_is_refused_before_anything_is_written(data, tmp_path):
    class Unnamed(ViTDet):
        pass

    config = load_preset("vitdet_s")
    config.model._target_ = Unnamed
    with pytest.raises(ConfigError, match=r'register_model\("NAME", Unnamed\)'):
        train(config, data, tmp_path / "run")

    config = load_preset("grid")
    config.model.norm = LazyCall(torch.nn.Identity)()
    with pytest.raises(ConfigError, match=r"model\.norm is not plain data"):
        train(config, data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "cls", "reason"),
    [
        ("vitdet", own_detectors.Grid, "memdet's own names"),
        ("VitDet_S", own_detectors.Grid, "memdet's own names"),
        ("../up", own_detectors.Grid, "a letter followed by"),
        ("plain", torch.nn.Linear, r"derives from memdet\.DetectionModel"),
    ],
)
def test_what_cannot_be_registered_is_refused(name, cls, reason):
    with pytest.raises(ConfigError, match=reason):
        memdet.register_model(name, cls)


def test_an_installed_package_needs_no_register(data, tmp_path, monkeypatch, registries):
    (tmp_path / "packaged.py").write_text("import own_detectors\nclass Mine(own_detectors.Grid): ...\n")
    (tmp_path / "packaged-1.dist-info").mkdir()
    (tmp_path / "packaged-1.dist-info/METADATA").write_text("Name: packaged\nVersion: 1\n")
    (tmp_path / "packaged-1.dist-info/entry_points.txt").write_text("[memdet.models]\nmine = packaged:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = train("mine", data, tmp_path / "run", {"train.max_iter": 1})

    del MODELS.entries["mine"], sys.modules["packaged"]
    assert type(memdet.Detector.load(run, device="cpu").model).__module__ == "packaged"


def test_a_model_that_cannot_be_traced_trains_without_a_plan(data, tmp_path, registries):
    class Picky(own_detectors.Grid):
        def losses(self, samples, normalisers, execution):
            assert not execution.worst_case
            return super().losses(samples, normalisers, execution)

    memdet.register_model("picky", Picky)
    run = train("picky", data, tmp_path, gpu=12)
    assert "cannot be planned" in log_of(run) and weights(run)


def test_a_plan_follows_an_edit_of_the_registered_file(tmp_path, registries):
    def planned_bytes(folder, copies):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "edited.py").write_text(
            "import memdet, own_detectors\n"
            "class Edited(own_detectors.Grid):\n"
            f"    def pixels(self, images): return super().pixels(images).repeat(1, {copies}, 1, 1)[:, :3]\n"
            "memdet.register_model('edited', Edited)\n"
        )
        return memdet.plan("edited", register=tmp_path / folder / "edited.py", gpu=12).peak_allocated_bytes

    assert planned_bytes("after", 4) > planned_bytes("before", 1)


def test_a_registered_backbone_brings_its_statistics_and_is_needed_to_open_the_run(data, tmp_path, registries):
    run = train("vitdet_s", data, tmp_path, TINY_VITDET | {"model.backbone": "patches"}, weights=None)

    model = memdet.Detector.load(run, device="cpu").model
    assert isinstance(model.backbone.net, BACKBONES.find("patches"))
    assert model.spec.statistics == ((100,) * 3, (50,) * 3)
    del BACKBONES.entries["patches"]
    with pytest.raises(InputError, match=r'--register FILE.*register_backbone\("patches"'):
        memdet.Detector.load(run)


@pytest.mark.slow
def test_a_timm_run_keeps_its_pretrained_batch_norm_and_is_the_start_of_another(data, tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    network = timm.create_model("resnet10t")
    network(torch.randn(2, 3, 32, 32))  # so that its statistics are learned ones
    torch.save(network.state_dict(), tmp_path / "resnet.pth")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    changes = TINY_VITDET | {"model.backbone": "timm/resnet10t", "train.max_iter": 1}
    run = train("vitdet_s", data, tmp_path / "run", changes, weights=tmp_path / "resnet.pth")
    memdet.train(resume=True, output=run, overrides={"train.max_iter": 2})

    assert "gave the same gradient" in log_of(run)
    assert weights(run)["backbone.net.network.bn1.running_mean"].equal(network.bn1.running_mean)
    assert not weights(run)["backbone.net.network.bn1.weight"].equal(network.bn1.weight)
    second = train(None, data, tmp_path / "second", {"train.max_iter": 1}, weights=run)
    assert memdet.Detector.load(second, device="cpu").model.spec.backbone == "timm/resnet10t"


@pytest.mark.slow
def test_other_ranks_know_the_class_that_this_process_registered(data, tmp_path):
    alone = train("grid", data, tmp_path / "alone")
    shared = train("grid", data, tmp_path / "shared", num_gpus=2)
    torch.testing.assert_close(weights(shared), weights(alone), atol=1e-5, rtol=1e-4)


class TwoRanks:
    """A communicator whose other rank has the same gradients, and a main rank whose statistics are all 7."""

    world_size = 2

    def all_reduce(self, tensors):
        pass

    def broadcast(self, tensors, source=0):
        for tensor in tensors:
            tensor.fill_(7)


def test_after_a_step_every_rank_has_the_main_ranks_batch_norm_statistics():
    model = own_detectors.Grid(3, norm=True)
    optimizer = build_optimizer(load_preset("grid").optimizer, model)
    TrainStep.of(model, optimizer, DeviceProfile(), comm=TwoRanks()).update()
    assert model.body[0].running_mean.eq(7).all() and not model.body[0].weight.eq(7).any()

"""Commands with a user's detectron2 config, and detectron2's catalog with memdet's presets."""

import json
from pathlib import Path

import pytest
import tiny
import torch

import memdet
from memdet.cli import main
from memdet.config import PRESETS, LazyCall, load_config, load_preset
from memdet.config.lazy import to_plain
from memdet.config.presets import configs_folder
from memdet.config.selection import Selection
from memdet.data.datasets.demo import write_scenes
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, DataError, MemdetError, WeightsError
from memdet.jobs.build import open_job
from memdet.jobs.resolve import resolve

pytestmark = pytest.mark.detectron2
CONFIG = Path(__file__).with_name("tiny_config.py")
THEIR_DATA = ["dataloader.train.dataset.names=scenes_train", "dataloader.test.dataset.names=scenes_val"]
THEIR_DATA += ["dataloader.train.mapper.instance_mask_format=bitmask"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("scenes"), train=4, val=3)


@pytest.fixture(scope="module")
def registration(scenes, tmp_path_factory):
    lines = ["from detectron2.data.datasets import register_coco_instances"]
    for split in ("train", "val"):
        (labels,) = (scenes / split).glob("*.json")
        lines.append(f"register_coco_instances('scenes_{split}', {{}}, {str(labels)!r}, {str(labels.parent)!r})")
    path = tmp_path_factory.mktemp("registration") / "scenes.py"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def train(folder, *overrides, **flags):
    return memdet.train(config_file=CONFIG, overrides=[f"train.output_dir={folder}", *overrides], **flags)


def steps_of(folder):
    lines = map(json.loads, (folder / "metrics.json").read_text(encoding="utf-8").splitlines())
    return [line for line in lines if "total_loss" in line]


def test_a_test_split_is_scored_with_the_best_weights(tmp_path):
    write_scenes(tmp_path / "data", {"train": 4, "val": 2, "test": 3})
    run = train(tmp_path / "run", data=tmp_path / "data")
    best = tmp_path / "run" / "model_best.safetensors"
    again = train(
        tmp_path / "again", data=tmp_path / "data", val_data=tmp_path / "data/test", weights=best, eval_only=True
    )
    assert run.test_scores == again.scores and "bbox/AP" in again.scores


def test_box_only_data_sets_the_classes_and_the_run_resumes_and_is_scored_again(real_data, tmp_path, capsys):
    cells = memdet.load_dataset(real_data / "bccd")
    few = {"train": cells.splits["train"][:4], "val": cells.splits["val"][:2]}
    memdet.register_dataset("few_cells", lambda: few, classes=cells.classes)
    words = ["train", "--config-file", str(CONFIG), "--data", "few_cells", f"train.output_dir={tmp_path}"]

    assert main([*words, "--gpu", "12", "train.max_iter=1"]) == 0
    said = capsys.readouterr().out
    assert all(text in said for text in ("mask head is left out", "Its samplers", "13 BatchNorm layers", "Planned"))
    tensors = torch.load(tmp_path / "model_final.pth")["model"]
    assert len(tensors["roi_heads.box_predictor.cls_score.bias"]) == len(cells.classes) + 1
    assert not any("mask_head" in name for name in tensors) and (tmp_path / "report.html").is_file()

    assert main([*words, "--resume"]) == 0
    assert [step["iteration"] for step in steps_of(tmp_path)] == [0, 1]
    capsys.readouterr()
    assert main([*words, "--eval-only", "--weights", str(tmp_path)]) == 0
    assert "AP-RBC" in capsys.readouterr().out
    assert main([*words, "--eval-only", "--weights", str(tmp_path), "model.roi_heads.box_head.fc_dims=[16,16]"]) == 2
    assert "not made for this model: 2 tensors are not in it" in capsys.readouterr().err


def test_run_length_encoded_masks_train_in_bf16_with_loader_workers(real_data, tmp_path, no_report):
    nuclei = memdet.load_dataset(real_data / "nuclei")
    memdet.register_dataset("few_nuclei", lambda: nuclei.splits["train"][:4], classes=nuclei.classes)
    outcome = train(tmp_path, "train.amp.enabled=True", "dataloader.train.num_workers=1", data="few_nuclei")
    assert "segm/AP" in outcome.scores
    assert [step["loss_mask"] for step in steps_of(tmp_path)] == pytest.approx([0.693] * 2, abs=0.05)  # ln 2


@pytest.mark.parametrize("overrides", [[], ["dataloader.evaluator=None"]], ids=["scored", "not scored"])
def test_a_last_update_that_breaks_the_weights_fails_the_run(overrides, scenes, tmp_path, monkeypatch, no_report):
    real_update = TrainStep.update

    def update(train_step):
        norm = real_update(train_step)
        for parameter in train_step.model.parameters():
            parameter.data.mul_(1e30)  # they stay finite, and nothing that they compute is
        return norm

    monkeypatch.setattr(TrainStep, "update", update)
    with pytest.raises(MemdetError, match="diverged: from step 2 on"):
        train(tmp_path, "train.max_iter=1", *overrides, data=scenes)
    assert not list(tmp_path.glob("model_*"))


def test_resume_takes_over_a_run_of_detectron2s_own_script(registration, tmp_path, no_report):
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import LazyConfig, instantiate
    from detectron2.engine import SimpleTrainer, hooks

    from memdet.config.files import run_registration

    run_registration(registration)
    config = LazyConfig.apply_overrides(LazyConfig.load(str(CONFIG)), THEIR_DATA)
    LazyConfig.save(config, str(tmp_path / "config.yaml"))
    config.optimizer.params.model = model = instantiate(config.model)
    optimizer = instantiate(config.optimizer)
    trainer = SimpleTrainer(model, instantiate(config.dataloader.train), optimizer)
    trainer.register_hooks(
        [hooks.PeriodicCheckpointer(DetectionCheckpointer(model, str(tmp_path), trainer=trainer), 2)]
    )
    trainer.train(0, 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    still = ["train.max_iter=3", "optimizer.lr=0", "dataloader.evaluator=None"]
    outcome = train(tmp_path, *THEIR_DATA, *still, resume=True)

    assert outcome.folder == tmp_path / "memdet" and all(path.read_bytes() == kept for path, kept in before.items())
    assert [step["iteration"] for step in steps_of(outcome.folder)] == [2]
    saved = torch.load(outcome.folder / "checkpoint_0000003.pt")
    for name, parameter in model.named_parameters():
        assert torch.equal(saved["model"][name], parameter) and saved["optimizer"][name]["step"] == 3
        # Adam's second moment keeps at least beta2 of what it was.
        assert (saved["optimizer"][name]["exp_avg_sq"] >= 0.989 * optimizer.state[parameter]["exp_avg_sq"]).all()


def test_two_ranks_share_their_loader_and_their_evaluator(registration, tmp_path, no_report):
    heads = ["model.roi_heads.num_classes=4", "model.roi_heads.box_predictor.test_score_thresh=0"]
    kept = f"dataloader.evaluator.output_dir={tmp_path}"
    outcome = train(tmp_path, *THEIR_DATA, *heads, kept, register=registration, num_gpus=2)
    assert len(steps_of(tmp_path)) == 2 and "bbox/AP" in outcome.scores
    found = json.loads((tmp_path / "coco_instances_results.json").read_text(encoding="utf-8"))
    assert len({each["image_id"] for each in found}) == 3


@pytest.mark.parametrize(
    ("overrides", "flags", "error", "message"),
    [
        (["dataloader.train.dataset.names=mine"], {}, DataError, "no dataset 'mine'.*--register FILE"),
        ([], {}, DataError, "instances_train2017.json.*--data"),
        (["model.roi_heads.num_classes=80"], {"data": True}, ConfigError, "Leave it out"),
        (THEIR_DATA[:1], {"data": True}, ConfigError, "Give only one"),
        (["model.backbone.fuse_type=both"], {"data": True}, ConfigError, "model cannot be built"),
        (["model.roi_heads.box_predictor.test_nms_tresh=0.4"], {}, ConfigError, r"mean '.*\.test_nms_thresh'"),
        ([], {"data": True, "weights": "coco"}, WeightsError, "for memdet's presets"),
        ([], {"data": True, "weights": __file__}, WeightsError, "cannot be read as weights"),
    ],
)
def test_bad_input_gets_a_message_before_any_step(overrides, flags, error, message, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        train(tmp_path / "run", *overrides, **flags | ({"data": scenes} if flags else {}))
    assert not (tmp_path / "run").exists()


OWN_CODE = """
from detectron2.config import LazyConfig
from detectron2.modeling import GeneralizedRCNN

_base = LazyConfig.load({config!r})
model, dataloader, train = _base.model, _base.dataloader, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

class Model(GeneralizedRCNN):
    def forward(self, inputs):
        losses = super().forward(inputs)
        assert losses["loss_cls"] > 1.2, "not what a new classifier gives"
        return {{**losses, "loss_own": losses["loss_cls"] * inputs[0]["weight"]}}

def weighted(mapper):
    return lambda record: {{**mapper(record), "weight": 0.5}}

model._target_ = Model
dataloader.train.mapper = dict(_target_=weighted, mapper=dataloader.train.mapper)
dataloader.train.mapper.mapper.instance_mask_format = "bitmask"
del dataloader.evaluator, dataloader.test
"""


def test_a_mapper_and_a_model_of_their_own_train_even_if_no_plan_can_be_made(scenes, tmp_path, no_report, capsys):
    (tmp_path / "own.py").write_text(OWN_CODE.format(config=str(CONFIG)), encoding="utf-8")
    memdet.train(config_file=tmp_path / "own.py", data=scenes, gpu=12, overrides={"train.output_dir": tmp_path / "run"})
    said = capsys.readouterr().out
    assert "costliest of 16 images" in said and "cannot be planned (AssertionError('not what" in said
    assert [step["loss_own"] / step["loss_cls"] for step in steps_of(tmp_path / "run")] == pytest.approx([0.5, 0.5])
    with pytest.raises(MemdetError, match=r"own cannot be planned \(AssertionError\('not what"):
        memdet.plan(config_file=tmp_path / "own.py", data=scenes, gpu=12)


def test_data_with_a_left_and_a_right_takes_the_flip_out_of_their_mapper(scenes):
    from detectron2.data.transforms import RandomFlip

    def flips_with(*overrides):
        config = load_config(CONFIG)
        config.dataloader.train.mapper.augmentations = [LazyCall(RandomFlip)(horizontal=True)]
        job = open_job(resolve(Selection(config, data=scenes, overrides=overrides)))
        return len(job.config.dataloader.train.mapper.augmentations)

    assert (flips_with(), flips_with("dataloader.dataset.classes={disc: left, star: right}")) == (1, 0)


def test_a_config_is_planned_without_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    few, many = (memdet.plan(config_file=CONFIG, gpu=12, micro_batch=1, objects=count) for count in (1, 900))
    assert few.fits and any("goes without it" in note for note in few.notes)
    assert many.peak_allocated_bytes > few.peak_allocated_bytes


@pytest.mark.parametrize("name", ["scenes", "scenes_train"])
def test_a_catalog_name_brings_its_validation_split_and_class_names(name, registration, scenes, capsys):
    assert main(["check", name, "--register", str(registration), "--json"]) == 0
    by_name = json.loads(capsys.readouterr().out)
    main(["check", str(scenes), "--json"])
    by_path = json.loads(capsys.readouterr().out)
    assert by_name["classes"] == by_path["classes"]
    for split in ("train", "val"):
        assert by_name["splits"][split]["per_class"] == by_path["splits"][split]["per_class"]


def test_a_preset_trains_on_a_catalog_name(registration, tmp_path, no_report):
    outcome = memdet.train(**tiny.selection("vitdet", "scenes", tmp_path, {"train.max_iter": 1}), register=registration)
    assert "segm/AP" in outcome.scores and "4 images to train on, 3 to" in (tmp_path / "log.txt").read_text("utf-8")


@pytest.mark.parametrize("name", [name for name in PRESETS if not name.endswith(("_l", "_h"))])
def test_detectron2_loads_a_preset_and_builds_its_model(name):
    from detectron2.config import LazyConfig, instantiate

    from memdet.config import instantiate as our_instantiate

    theirs, ours = LazyConfig.load(str(configs_folder() / PRESETS[name] / f"{name}.py")), load_preset(name)
    assert to_plain(theirs) == to_plain(ours)
    with torch.device("meta"):
        assert instantiate(theirs.model).arguments == our_instantiate(ours.model).arguments


def test_a_configs_adamw_takes_the_same_steps_with_its_state_and_gradients_on_the_host(scenes, tmp_path):
    common = "train.max_iter=2", "train.seed=1", "dataloader.train.num_workers=0"
    for name, setting in ("fp32", "train.optimizer_state=fp32"), ("host", "train.offload_gradients=True"):
        train(tmp_path / name, *common, setting, data=scenes)
    exact, moved = (torch.load(tmp_path / name / "model_final.pth")["model"] for name in ("fp32", "host"))
    assert "host optimizer state and gradients" in (tmp_path / "host" / "log.txt").read_text(encoding="utf-8")
    torch.testing.assert_close(moved, exact, rtol=1e-5, atol=1e-6)


def test_hours_replace_a_configs_own_length_and_resuming_keeps_the_steps(scenes, tmp_path):
    train(tmp_path, data=scenes, hours=1e-9)
    train(tmp_path, data=scenes, hours=1e-9, resume=True)
    assert [line["iteration"] for line in steps_of(tmp_path)] == [0]
    assert (tmp_path / "log.txt").read_text(encoding="utf-8").count("Timing a few steps") == 1

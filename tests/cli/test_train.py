import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from saved_runs import saved_run

import memdet
from memdet.cli import COMMANDS, main
from memdet.cli.train import COMMON_OVERRIDES
from memdet.config import load_preset
from memdet.config.lazy import to_plain
from memdet.config.selection import Selection
from memdet.jobs.resolve import resolve
from memdet.models import FAMILIES

SCRIPT = Path(__file__).parents[2] / "tools" / "train.py"


def test_help_loads_nothing_heavy():
    program = (
        "import contextlib, sys; from memdet.cli import COMMANDS, main\n"
        "for words in [[], *([name] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): main([*words, '--help'])\n"
        "assert not {'torch', 'numpy', 'omegaconf'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert all(f"usage: memdet {name}" in printed for name in COMMANDS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--preset", "vitdet_x"], "Unknown preset"),
        (["train.max_iters=3", "--preset", "demo", "train.seed=1"], "Did you mean 'train.max_iter'"),
        (["--batch-size", "0"], "at least 1"),
        (["--batch-size", "2", "dataloader.train.total_batch_size=4"], "Give only one"),
        (["--config-file", "absent.py"], "absent.py"),
        (["--data", "no such folder"], "no such folder"),
        (["train.device=cuda:99"], "memdet doctor"),
    ],
)
def test_bad_input_is_one_message_and_status_2_and_leaves_no_folder(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.windows
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_script_trains_with_workers(kind, tmp_path):
    overrides = {"dataloader.train.num_workers": 1, "dataloader.train.total_batch_size": 1}
    selection = tiny.selection(kind, tiny.scenes(tmp_path / "my images"), tmp_path / "my run", overrides)
    words = tiny.command_line(selection)[1:]
    done = subprocess.run([sys.executable, SCRIPT, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 image in one pass" in done.stdout and "step 4/4" in done.stdout
    assert (tmp_path / "my run" / "model_final.safetensors").is_file()


def test_a_card_that_is_full_from_the_start_is_one_message(monkeypatch, capsys):
    def train(**_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    monkeypatch.setattr("memdet.api.train.train", train)
    assert main(["train"]) == 1
    assert "Close what else uses the card" in capsys.readouterr().err


def test_a_name_that_the_file_system_refuses_is_one_message(tmp_path, capsys):
    assert main(["train", f"train.output_dir={tmp_path / ('x' * 300)}"]) in (1, 2)
    said = capsys.readouterr().err
    assert said.startswith("memdet: ") and "x" * 300 in said


def test_the_short_flags_set_their_keys_and_print_config_trains_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = tiny.scenes(tmp_path / "data")
    flags = "--preset vitdet_s --epochs 2.5 --lr 3e-4 --image-size 128 --device cpu --output 007 --print-config"
    assert main(["train", "--data", str(data), *flags.split()]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    expected = {"epochs": 2.5, "max_iter": 8, "image_size": 128, "device": "cpu", "output_dir": "007"}
    assert {name: config["train"][name] for name in expected} == expected
    assert config["optimizer"]["lr"] == config["optimizer"]["params"]["base_lr"] == 3e-4
    assert config["model"]["num_classes"] == 3 and list(tmp_path.iterdir()) == [data]


def test_print_config_shows_the_model_that_the_starting_weights_imply(tmp_path, capsys):
    run = saved_run(tmp_path / "run", "yolos")
    assert main(["train", "--weights", str(run), "--print-config"]) == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["width"], model["depth"]) == (tiny.YOLOS["width"], tiny.YOLOS["depth"])


def test_every_override_that_help_shows_is_accepted():
    examples = [line.split()[0] for line in COMMON_OVERRIDES.splitlines()[1:]]
    assert len(resolve(Selection("vitdet_b", overrides=examples)).explicit) == len(examples) > 5


def test_a_loaded_config_trains_and_is_left_as_it_was(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    config = load_preset("yolos_tiny")
    config.model.update(tiny.YOLOS)
    config.train.update(init_checkpoint="none", max_iter=2)
    before = to_plain(config)
    run = memdet.train(config, data=tiny.scenes(tmp_path / "data"), image_size=64, device="cpu")
    assert run.folder == Path("output/yolos") and to_plain(config) == before
    assert memdet.Detector.load(run).model.arguments["width"] == tiny.YOLOS["width"]
    assert memdet.plan(config, gpu=12, image_size=64).image_size == 64

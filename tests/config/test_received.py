"""Someone else's file is data: it calls nothing, and looks nothing up."""

import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from planting import FILES, PLAN, PREDICT, RELEASED, RESUME, SCORE, TRAIN, fields_of, plant
from saved_runs import photo

import memdet
from memdet.cli import main
from memdet.jobs.resolve.record import stored_config
from memdet.runs.description import RunDescription

pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver")  # the only name that omegaconf 2.3 has

CALL = {"_target_": "os.makedirs", "name": "called"}
KNOWN_CALL = {"_target_": "memdet.engine.schedule.warmup_cosine", "max_iter": CALL}
LOOKUP = "${planted:secret}"
PAYLOADS = {
    "call": CALL,
    "call in a list": [CALL],
    "known call": KNOWN_CALL,
    "lookup": LOOKUP,
    "lookup in a list": [LOOKUP],
    "lookup after a backslash": "\\" + LOOKUP,
    "lookup as a key": LOOKUP,
}


@pytest.fixture(scope="module", autouse=True)
def scenes(tmp_path_factory):
    memdet.register_dataset("scenes", tiny.scenes(tmp_path_factory.mktemp("data")))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for name, received in FILES.items():
        received.make(root / name)
    return root


@pytest.fixture
def try_planted(originals, tmp_path, monkeypatch, capsys, no_report):
    """Run a command on a file with a value planted in it, check that no harm came, and return the exit status."""
    looked_up = []
    OmegaConf.register_new_resolver("planted", lambda name: looked_up.append(name) or 1, replace=True)

    def run(name, field, payload, command):
        monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
        file = shutil.copytree(originals / name, Path("given")) / FILES[name].file
        photo(Path("photo.png"))
        plant(file, field, PAYLOADS[payload], as_key=payload.endswith("key"))
        capsys.readouterr()

        status = main(command.split())

        assert not looked_up and not Path("called").exists()
        printed = capsys.readouterr()
        message = (printed.err or printed.out).replace("\n", "")
        assert status in (0, 2), message
        # Where a field takes any text, such as a path, the message is about that text.
        assert status == 0 or "given" in message or file.name in message or "planted:secret" in message, message
        return status

    yield run
    OmegaConf.clear_resolver("planted")


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(name=st.sampled_from(list(FILES)), payload=st.sampled_from(list(PAYLOADS)), data=st.data())
def test_no_field_of_any_file_makes_any_command_call_or_look_up(name, payload, data, originals, try_planted):
    field = data.draw(st.sampled_from(fields_of(originals / name / FILES[name].file)))
    try_planted(name, field, payload, data.draw(st.sampled_from(FILES[name].commands)))


@pytest.mark.parametrize("payload", ["call", "lookup"])
@pytest.mark.parametrize(
    ("name", "field", "command"),
    [
        ("yolos", "hidden_size", TRAIN),
        ("detr", "d_model", PLAN),
        ("preprocessor", "size.longest_edge", PREDICT),
        ("package", "model_config.num_windows", TRAIN),
        ("run", "arguments.width", SCORE),
        ("run", "arguments.max_detections", PREDICT),
        ("run", "model.width", RESUME),
        ("run", "train.seed", RESUME),
        ("onnx", "scoring.arguments.max_detections", FILES["onnx"].commands[0]),
    ],
    ids=lambda text: text.split()[0],
)
def test_where_a_number_belongs_all_else_is_refused(name, field, command, payload, try_planted):
    assert try_planted(name, field.split("."), payload, command) == 2


def changed_run(folder, key, value):
    run = shutil.copytree(RELEASED / "yolos", folder / "run")
    plant(run / "config.yaml", key.split("."), value)
    return run


def refusal(arguments, capsys):
    assert main([str(argument) for argument in arguments]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("levels", [0, 40])
def test_a_config_that_contains_itself_or_unfolds_without_end_is_refused(levels, tmp_path, capsys):
    value = []
    value += [] if levels else [value]
    for _ in range(levels):
        value = [value, value]
    run = changed_run(tmp_path, "train.seed", value)
    assert "config.yaml is damaged" in refusal(["eval", run], capsys)


def test_a_known_call_is_refused_in_another_place(tmp_path, capsys):
    run = changed_run(tmp_path, "lr_multiplier._target_", "torch.optim.adamw.AdamW")
    assert "config.yaml names torch.optim.adamw.AdamW" in refusal(["train", "--resume", "--output", run], capsys)


@pytest.mark.parametrize("loggers", [["tensorboard", "wandb"], "MLflow, tensorboard"])
def test_a_resumed_run_starts_no_tracker_that_leaves_the_machine(loggers, tmp_path, notes):
    run = changed_run(tmp_path, "train.loggers", loggers)
    assert stored_config(run, RunDescription.read(run)).train.loggers == ["tensorboard"]
    assert any("add train.loggers=" in note for note in notes)

import pytest
from saved_runs import saved_run

from memdet.cli import main
from memdet.manifest import MANIFEST_FILE


@pytest.mark.windows
@pytest.mark.parametrize(
    ("kind", "format", "files", "verdict"),
    [
        ("vitdet", "detectron2", ["config.py", "model.pth"], "Only keys and shapes were checked"),
        ("yolos", "transformers", ["config.json", "model.safetensors", "preprocessor_config.json"], "pipeline gives"),
        ("yolos", "onnx", ["model.onnx"], "onnxruntime gives"),
    ],
)
def test_export_writes_its_files_and_says_what_it_checked(tmp_path, capsys, kind, format, files, verdict):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    run, output = saved_run(tmp_path / "run", kind, depth=2), tmp_path / "für später"
    output.mkdir()

    assert main(["export", str(run), "--format", format, "--output", str(output)]) == 0

    assert sorted(path.name for path in output.iterdir()) == [MANIFEST_FILE, *files]
    assert verdict in capsys.readouterr().out


def test_missing_onnx_packages_are_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("memdet.inference.onnx_model.find_spec", lambda name: None)
    assert main(["export", str(saved_run(tmp_path / "run")), "--format=onnx", f"--output={tmp_path / 'm.onnx'}"]) == 1
    assert "pip install onnx onnxscript onnxruntime" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]

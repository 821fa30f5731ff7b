"""The manual's commands, links and keys."""

import argparse
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import tiny

import memdet
from memdet.cli import COMMANDS, main
from memdet.config import load_preset
from memdet.config.lazy import to_plain
from memdet.config.presets import PRESETS
from memdet.config.selection import Selection

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    return [text for kind, text in found if kind in language]


def commands(page):
    lines = "".join(blocks(page, ("", "sh"))).replace("python tools/train.py", "memdet train")
    lines = re.sub(r'"C:.*"', "path/to/dataset", lines).replace("pip install . && ", "")
    return [shlex.split(line, comments=True)[1:] for line in lines.splitlines() if line.startswith("memdet ")]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, no_report):
    """A folder with the paths that the manual uses, in which every preset is tiny."""
    folder = tmp_path_factory.mktemp("manual")
    tiny.scenes(folder / "path/to/dataset")
    (folder / "photos").mkdir()
    shutil.copy(folder / "path/to/dataset/val/0001.jpg", folder / "photos/a.jpg")
    shutil.copytree(folder / "photos", folder / "new/images")
    real_changes = Selection.changes

    def changes(selection):
        if selection.preset is None and selection.config_file is None:
            small = {"train.max_iter": 1, "train.image_size": 96}
            return real_changes(selection) | small
        kind = "yolos" if "yolos" in str(selection.preset) else "vitdet"
        from_scratch = {"train.max_iter": 1, "train.init_checkpoint": "none", "train.freeze_blocks": 0}
        return (
            real_changes(selection) | tiny.selection(kind, None, selection.output or "auto", from_scratch)["overrides"]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(Selection, "changes", changes)
        yield folder


@pytest.mark.slow
def test_the_manuals_commands_run_at_small_size(workplace):
    # The commands for several GPUs and for detectron2's configs run in those features' own tests.
    names = "configs datasets augmentation tiles oriented out-of-memory "
    names += "memory predict results thresholds audit export resuming windows"
    for page in ["README.md", *(f"docs/{name}.md" for name in names.split())]:
        assert commands(page), page
        for words in commands(page):
            assert main(words) == 0, words
    assert {"detector.onnx", "demo.onnx", "demo_d2", "found"} <= {path.name for path in workplace.iterdir()}

    exec(blocks("docs/predict.md", ("python",))[0], {})
    assert (workplace / "a_drawn.jpg").is_file()


@pytest.mark.slow
def test_the_tutorial_goes_from_labels_to_an_export(workplace, capsys):
    shutil.copytree(workplace / "path/to/dataset", workplace / "BCCD_Dataset/BCCD")
    for run in ("first", "second"):  # another page uses these names too
        shutil.rmtree(workplace / "output" / run, ignore_errors=True)
    for words in commands("docs/tutorial.md"):
        assert main(words) == 0, words

    printed = "".join(capsys.readouterr())
    shown = "".join(blocks("docs/tutorial.md", ("text",)))
    for line in (
        "Samples with their labels drawn: samples.jpg",
        "Done. The run is in output/first",
        "Validation scores of the best weights",
        "The results are in found.",
        "Checking the file against the model...",
        "Wrote cells.onnx",
    ):
        assert line in shown and line in printed.replace("\\", "/")
    shutil.rmtree(workplace / "output/second")


@pytest.mark.slow
def test_the_loop_from_pre_labels_to_a_second_run_runs(workplace):
    if not (workplace / "output/vitdet_b").exists():
        assert main(["train", "--preset", "vitdet_b", "--data", "path/to/dataset"]) == 0
    for words in commands("docs/labelling.md"):
        if words[0] == "predict":
            words.append("--threshold=0")  # after one step, the model is sure of nothing
        assert main(words) == 0, words
    assert (workplace / "output/second/model_final.safetensors").is_file()
    assert memdet.load_dataset(workplace / "converted").format == "yolo"


@pytest.mark.slow
def test_the_python_example_and_the_config_example_run(workplace):
    names = {"__name__": "__main__"}
    exec(blocks("docs/api.md", ("python",))[0], names)
    assert names["plan"].fits and (names["run"].folder / "model_final.safetensors").is_file()

    (workplace / "mine.py").write_text(blocks("docs/configs.md", ("python",))[0], encoding="utf-8")
    assert main(["train", "--config-file", "mine.py"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("example", [0, 1], ids=["sweep", "folds"])
def test_the_loops_that_end_in_compare_run(example, workplace, capsys):
    exec(blocks("docs/choosing.md", ("python",))[example], {"__name__": "__main__"})
    table = capsys.readouterr().out.rpartition("Settings that differ")[2]
    assert ("optimizer.lr", "dataloader.dataset.source")[example] in table


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_links_every_page():
    linked = re.findall(r"\]\(([^)#]*)", PAGES[0].read_text(encoding="utf-8"))
    assert set(PAGES[1:]) - {ROOT / target for target in linked} == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"memdet.cli.{command}").add_arguments(parser)
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    flags, documented = (set(re.findall(r"--[a-z][\w-]*", text)) for text in (parser.format_usage(), manual))
    assert flags and flags - documented == set()


def test_every_public_name_is_in_the_reference():
    documented = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert set(memdet.__all__) - set(documented) == set()


def documented_keys():
    """The full keys that have a row in the reference. A row's section or its table's heading gives their beginning."""
    dataset_keys = (
        (ROOT / "docs/datasets.md").read_text(encoding="utf-8").partition("\n## Keys")[2].partition("\n## ")[0]
    )
    reference = (ROOT / "docs/configs.md").read_text(encoding="utf-8") + "\n## `dataloader.dataset`" + dataset_keys
    keys, prefix = set(), ""
    for line in reference.splitlines():
        if line.startswith("## "):
            section = re.fullmatch(r"## `([\w.]+)`", line)
            prefix = f"{section[1]}." if section else ""
        elif heading := re.match(r"\| Under `([\w.]+)`", line):
            prefix = f"{heading[1]}."
        elif line.startswith("| `--"):  # a flag, and the key that it sets
            keys.update(re.findall(r"`(\w+\.[\w.]+)`", line))
        elif line.startswith("|"):
            keys.update(prefix + name for name in re.findall(r"`([\w.]+)`", line.split("|")[1]))
    return keys


@pytest.mark.parametrize("preset", {family: name for name, family in PRESETS.items()}.values())
def test_every_key_is_in_the_reference(preset):
    def keys_of(node, prefix=""):
        for name, value in node.items():
            if isinstance(value, dict):
                yield from keys_of(value, f"{prefix}{name}.")
            elif name != "_target_":
                yield prefix + name

    # These only repeat another key, for the function that needs its value.
    copies = {"model.image_size", "dataloader.train.augmentation.image_size", "optimizer.params.base_lr"}
    copies |= {"lr_multiplier.max_iter"}
    assert set(keys_of(to_plain(load_preset(preset)))) - documented_keys() - copies == set()

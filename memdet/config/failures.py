"""Saying why a config does not load, where the cause lies with detectron2."""

import re
import traceback
from importlib.metadata import version
from pathlib import Path

INSTALL = (
    "Make an environment from memdet's environment.yml (see docs/detectron2.md), or take a --preset, which needs none"
)
PACKAGE_FIXES = {"pkg_resources": 'pip install "setuptools<81"', "cv2": "pip install opencv-python-headless"}


def detectron2_failure(error: BaseException) -> str | None:
    """Return the cause and the fix if `error` comes from importing detectron2, and otherwise None."""
    missing = ""  # the module that could not be imported
    if isinstance(error, ImportError):
        missing = error.name or ""
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}"

    if missing == "detectron2":
        return f"this config needs detectron2, which is not installed. {INSTALL}."
    if _raised_by_its_modules(error):
        if isinstance(error, ModuleNotFoundError) and not missing.startswith(("detectron2", "torch")):
            fix = PACKAGE_FIXES.get(missing, f"Install {missing}")
            return f"detectron2 is installed, but needs {missing}, which is not. {fix}"
        return (
            f"detectron2 is installed, but does not import on torch {version('torch')} ({cause}). "
            f"It has to be rebuilt for this torch. {INSTALL}."
        )
    if missing.startswith("detectron2."):
        return (
            f"the installed detectron2 lacks what this config imports ({cause}). Release 0.6 has no ViTDet: "
            "install detectron2's main branch, or take --preset vitdet_b, which needs neither."
        )
    return None


def not_a_lazy_config(path: Path) -> str:
    """Say what to give in place of a file that is not Python."""
    text = ""
    if path.suffix.lower() in (".yaml", ".yml"):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    if re.search(r"^(_BASE_|MODEL|SOLVER|DATASETS):", text, re.MULTILINE):
        twin = path.with_suffix(".py")
        example = twin if twin.is_file() else "detectron2's configs/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"
        return (
            f"{path} is a yacs config, for detectron2's train_net.py. memdet runs lazy configs, which are .py files, "
            f"such as {example}. See docs/detectron2.md, or take a --preset."
        )
    if "_target_:" in text:
        return f"{path} only lists a config's values. Give the .py file that made it, or a run's own config.yaml."
    return f"{path} is not a lazy config, which is a .py file. Start from a preset: see docs/configs.md."


def _raised_by_its_modules(error: BaseException) -> bool:
    """Say whether one of detectron2's modules failed as it was imported."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        # Its config loader runs the user's files under a name in its package too, which does not count.
        is_theirs = module.partition(".")[0] == "detectron2" and not module.startswith("detectron2._cfg_loader")
        if is_theirs and frame.f_code.co_name == "<module>":
            return True
    return False

"""Saying why a config does not load, where the cause lies with detectron2."""

import re
import traceback
from pathlib import Path

INSTALL = (
    "Make an environment from memdet's environment.yml (see docs/detectron2.md), or take a --preset, which needs none"
)
PACKAGE_FIXES = {"pkg_resources": 'pip install "setuptools<81"', "cv2": "pip install opencv-python-headless"}


def detectron2_failure(error: BaseException) -> str | None:
    """Return the cause and the fix if `error` comes from importing detectron2, and otherwise None."""
    missing = (error.name or "") if isinstance(error, ImportError) else ""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if missing == "detectron2":
        return f"this config needs detectron2, which is not installed. {INSTALL}."
    if _raised_by_its_modules(error):
        if isinstance(error, ModuleNotFoundError) and not missing.startswith(("detectron2", "torch")):
            fix = PACKAGE_FIXES.get(missing, f"Install {missing}")
            return f"detectron2 is installed, but needs {missing}, which is not. {fix}"
        import torch

        return (
            f"detectron2 is installed, but does not import on torch {torch.__version__} ({cause}). "
            f"Rebuild it for this torch. Or: {INSTALL[0].lower()}{INSTALL[1:]}."
        )
    if missing.startswith("detectron2."):
        return (
            f"the installed detectron2 lacks what this config imports ({cause}). Release 0.6 has no ViTDet: "
            "install detectron2's main branch, or take --preset vitdet_b, which needs neither."
        )
    return None


def not_a_lazy_config(path: Path) -> str:
    text = path.read_bytes()[: 2**20].decode("utf-8", "replace") if path.suffix.lower() in (".yaml", ".yml") else ""
    if re.search(r"^\ufeff?(_BASE_|MODEL|SOLVER|DATASETS):", text, re.MULTILINE):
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
    """Its config loader runs files under a name in its package too, which does not count."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>")
    return any(re.match(r"detectron2($|\.(?!_cfg_loader))", frame.f_globals.get("__name__", "")) for frame in frames)

"""Running detectron2's main branch from an unbuilt checkout, which has ViTDet where release 0.6 does not.

Importing it changes the process for good and hides an installed detectron2, so tests go through `in_subprocess`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

VARIABLE = "MEMDET_DETECTRON2_SOURCE"
# Training memory in projects/ViTDet/README.md, which is peak allocated memory at one image per GPU.
# detectron2 logs MiB (utils/events.py), and does not say how they became "GB". They are read as GiB.
PUBLISHED_GIB = {
    "mask_rcnn_vitdet_b_100ep": 10.9,
    "mask_rcnn_vitdet_l_100ep": 20.9,
    "mask_rcnn_vitdet_h_75ep": 31.5,
    "cascade_mask_rcnn_vitdet_b_100ep": 12.3,
    "cascade_mask_rcnn_vitdet_l_100ep": 22.3,
    "cascade_mask_rcnn_vitdet_h_75ep": 32.9,
}
# Its seconds for a training step, with one image on each of 64 A100s.
PUBLISHED_SECONDS = dict(zip(PUBLISHED_GIB, (0.314, 0.603, 1.098, 0.362, 0.643, 1.137), strict=True))
PUBLISHED_RUN: dict[str, Any] = {"precision": "fp16", "gpu": "A100", "distributed": True}
_CALL = (
    "import json, pathlib, runpy, sys, detectron2_source; detectron2_source.activate(); "
    "result = runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3])); print(); print(json.dumps(result))"
)


def source() -> Path | None:
    return Path(os.environ[VARIABLE]).resolve() if os.environ.get(VARIABLE) else None


def activate() -> Path:
    """Make `import detectron2` give the checkout, with a working model zoo, and return the checkout's folder."""
    folder = source()
    if folder is None:
        raise RuntimeError(f"Set {VARIABLE} to a checkout of detectron2's main branch.")
    sys.path.insert(0, str(folder))
    # The zoo finds its configs through pkg_resources, which setuptools has dropped, and only in a built package.
    absent = "pkg_resources" not in sys.modules and find_spec("pkg_resources") is None
    if absent:
        sys.modules["pkg_resources"] = ModuleType("pkg_resources")
    from detectron2 import model_zoo

    if absent:
        del sys.modules["pkg_resources"]
    model_zoo.get_config_file = model_zoo.model_zoo.get_config_file = lambda name: str(folder / "configs" / name)
    return folder


def vitdet_config(name: str) -> Any:
    """Load one of the published recipes, such as `mask_rcnn_vitdet_b_100ep`."""
    folder = activate()
    from detectron2.config import LazyConfig

    return LazyConfig.load(str(folder / "projects" / "ViTDet" / "configs" / "COCO" / f"{name}.py"))


def estimate_vitdet(
    name: str, images: int = 1, objects: int = 128, recompute: bool = False, estimate: Any = None, **options: Any
) -> Any:
    """Call `estimate_memory`, or `estimate`, on a published model. Each object is a foreground RoI, up to 128."""
    config = vitdet_config(name)
    import torch
    from detectron2.config import instantiate
    from detectron2.structures import Boxes, Instances, PolygonMasks
    from detectron2.utils.events import EventStorage
    from torch.utils.checkpoint import checkpoint

    from memdet import estimate_memory
    from memdet.memory.trace.skipping import build_weightless

    class Recomputed(torch.nn.Sequential):  # what `use_act_checkpoint` does, without needing fairscale
        def forward(self, tokens: Any) -> Any:
            return checkpoint(self[0], tokens, use_reentrant=False)

    def example() -> dict[str, Any]:
        corners = 900 * torch.rand(objects, 2, generator=torch.Generator().manual_seed(0))
        truth = Instances(
            (1024, 1024),
            gt_boxes=Boxes(torch.cat([corners, corners + 100], dim=1)),
            gt_classes=torch.zeros(objects, dtype=torch.int64),
            gt_masks=PolygonMasks([[[x, y, x + 100, y, x, y + 100]] for x, y in corners.tolist()]),  # as in COCO
        )
        return {"image": torch.zeros(3, 1024, 1024, dtype=torch.uint8), "instances": truth}

    model = build_weightless(lambda: instantiate(config.model))
    if recompute:
        model.backbone.net.blocks = torch.nn.ModuleList(map(Recomputed, model.backbone.net.blocks))
    with EventStorage():
        return (estimate or estimate_memory)(model, [example() for _ in range(images)], **options)


def in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a top-level function in a new process that has the checkout. Arguments and result travel as JSON."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    finished = subprocess.run(
        [sys.executable, "-c", _CALL, function.__code__.co_filename, function.__name__, json.dumps(arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    if finished.returncode:
        raise RuntimeError(f"{function.__name__} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])

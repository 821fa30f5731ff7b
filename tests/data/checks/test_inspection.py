import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from memdet.data.checks import inspection
from memdet.data.images.levels import DEFAULT_RULE, PixelRule


def write_old_image(path, seed, dtype=np.uint8):
    Image.fromarray(np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (20, 30), dtype)).save(path)
    os.utime(path, (1e9 + seed, 1e9 + seed))
    return str(path)


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    """Inspects three images, and returns their facts and the names of those that it had to decode."""
    paths = [
        write_old_image(tmp_path / f"{n}.png", n, dtype) for n, dtype in enumerate([np.uint8, np.uint16, np.uint8])
    ]
    decoded, decode = [], inspection._inspect
    monkeypatch.setattr(inspection, "FEWEST_CACHED_IMAGES", 3)
    monkeypatch.setattr(inspection, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(inspection, "_inspect", lambda rule, path: decoded.append(path) or decode(rule, path))

    def run(reuse, rule=DEFAULT_RULE):
        decoded.clear()
        facts = inspection.inspect_images("data", paths, rule, reuse=reuse, progress=False)
        return facts, sorted(Path(path).stem for path in decoded)

    return run


def test_scoring_decodes_only_the_images_that_changed_since_training(inspect, tmp_path):
    first, _ = inspect(reuse=False)
    assert inspect(reuse=True, rule=PixelRule((0, 4000))) == (first, [])
    write_old_image(tmp_path / "2.png", seed=7)
    facts, decoded = inspect(reuse=True)
    assert decoded == ["2"]
    assert inspect(reuse=False) == (facts, ["0", "1", "2"])
    assert inspect(reuse=True, rule=PixelRule(bands=(0,)))[1] == ["0", "1", "2"]


def test_a_damaged_cache_only_costs_time(inspect, tmp_path):
    first, _ = inspect(reuse=False)
    [cache] = (tmp_path / "cache").rglob("*.sqlite")
    cache.write_bytes(b"no database" * 100)
    assert inspect(reuse=True) == (first, ["0", "1", "2"])

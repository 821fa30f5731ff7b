import numpy as np
import pytest

from memdet import load_dataset, register_dataset
from memdet.data.images.thumbnails import Thumbnail
from memdet.data.splits import lookalikes
from memdet.data.splits.lookalikes import Looks, group_look_alikes


def fixed_camera(scenes, copies, seed=0):
    """Image `n` shows scene `n % scenes`: one background, two objects at places of the scene's own, and noise."""
    rng = np.random.default_rng(seed)
    background = rng.integers(80, 200, (8, 8), np.uint8).repeat(4, 0).repeat(4, 1)
    places = rng.permutation(32 * 32)[:scenes]
    rows, thumbnails = [], {}
    for number in range(scenes * copies):
        grey = background + rng.integers(0, 3, (32, 32), np.uint8)
        for half, cell in enumerate(divmod(places[number % scenes], 32)):
            top, left = 16 * half + cell // 8 * 4, cell % 8 * 4
            grey[top : top + 4, left : left + 4] = 0
        annotations = [{"bbox": [0, 0, 480, 480], "category_id": 0}]
        rows.append({"file_name": f"{number}.jpg", "width": 480, "height": 480, "annotations": annotations})
        thumbnails[number] = Thumbnail(grey.tobytes(), bytes(128), 480, b"%d" % number)
    register_dataset("fixed camera", lambda: rows, classes=["cat"])
    records = load_dataset("fixed camera").splits["train"]
    return Looks.of([records], dict(zip(records.file_names, thumbnails.values(), strict=True)))


@pytest.mark.parametrize(("scenes", "copies"), [(1000, 2), (100, 20), (1, 2000)])
def test_nearly_alike_images_are_grouped_by_scene_with_a_few_comparisons_each(scenes, copies, monkeypatch):
    compared, are_near = [], lookalikes._are_near

    def counted(looks, first, second):
        compared.append(len(first))
        return are_near(looks, first, second)

    monkeypatch.setattr(lookalikes, "_are_near", counted)
    groups = group_look_alikes(fixed_camera(scenes, copies)).reshape(copies, scenes)

    assert (groups == groups[0]).all() and len(set(groups[0])) == scenes
    assert sum(compared) < 20 * scenes * copies  # all pairs would be 1,000 for each image

"""What the weights have learned about a class stays with that class."""

import re

import pytest
import tiny
import torch
from safetensors.torch import save_file

from memdet.errors import WeightsError
from memdet.models.exporting import exporter_for
from memdet.models.pretrained.classes import match_classes
from memdet.models.pretrained.coco import COCO_CLASSES, COCO_CLASSES_BY_ID
from memdet.models.pretrained.sources import Pretrained
from memdet.runs.run import describe_run
from memdet.runs.weights import with_run

BEFORE, AFTER = ["cat", "dog"], ["bird", "dog", "cat"]


def as_run(model, folder):
    describe_run(folder, model, BEFORE, {})
    save_file(
        {name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model_final.safetensors"
    )


def as_export(model, folder):
    exporter_for(model).write_library_config(folder, BEFORE)
    if model.family == "vitdet":
        torch.save({"model": model.state_dict()}, folder / "model.pth")
    else:
        save_file(
            {name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors"
        )


def by_class(name, tensor, count):
    """Return a class layer's rows for each class, and those that follow them, as the background's does."""
    each = 4 if "bbox_pred" in name else 1
    return tensor[: each * count].unflatten(0, (count, each)), tensor[each * count :]


def assert_kept(model, source, places, new_place, fresh):
    """`places` says where each of the source's kept classes has gone."""
    old, counts = source.state_dict(), [each.arguments["num_classes"] for each in (source, model)]
    class_layers = set()
    for name, tensor in model.state_dict().items():
        if tensor.shape == old[name].shape:
            assert tensor.equal(old[name]), name
            continue
        class_layers.add(re.sub(r"\.\d+|\.(weight|bias)$", "", name).rpartition(".")[2])
        (theirs, their_rest), (ours, our_rest) = by_class(name, old[name], counts[0]), by_class(name, tensor, counts[1])
        assert ours[list(places.values())].equal(theirs[list(places)]) and our_rest.equal(their_rest), name
        assert not any(ours[new_place].equal(ours[place]) for place in places.values()), name
        if fresh:
            assert ours[new_place].equal(by_class(name, fresh[name], counts[1])[0][new_place]), name
    return class_layers


@pytest.mark.parametrize("store", [as_run, as_export])
@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("small", {"cls_score", "cls_token_score", "bbox_pred", "predictor"}),
        ("cascade", {"cls_score", "predictor"}),
        ("yolos", {"layers"}),
        ("detr", {"class_labels_classifier"}),
        ("rfdetr", {"class_embed", "enc_out_class_embed"}),
    ],
)
def test_with_one_more_class_the_others_keep_their_rows(kind, layers, store, tmp_path):
    source, model = tiny.model(kind, num_classes=2), tiny.model(kind, seed=1)
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    store(source, tmp_path)

    notes = model.load_pretrained(with_run(str(tmp_path)), AFTER)

    assert assert_kept(model, source, {0: 2, 1: 1}, 0, fresh) == layers
    assert "kept for dog, cat, and are new for bird" in " ".join(notes)
    with pytest.raises(WeightsError, match="bird would be random"):
        model.load_pretrained(with_run(str(tmp_path)), AFTER, may_reset=False)


@pytest.mark.parametrize("source_name", ["coco", "a local copy"])
@pytest.mark.parametrize("kind", ["vitdet", "yolos", "detr", "rfdetr"])
def test_cocos_classes_keep_their_rows_beside_a_new_one(kind, source_name, tmp_path):
    coco = COCO_CLASSES if kind == "vitdet" else COCO_CLASSES_BY_ID
    source, path = tiny.model(kind, num_classes=len(coco)), str(tmp_path / "published.pth")
    torch.save(source.state_dict(), path)
    model = tiny.model(kind, seed=1, coco_weights=path)

    model.load_pretrained("coco" if source_name == "coco" else path, ["helmet", "Stop_Sign", "person"])

    assert assert_kept(model, source, {coco.index("stop sign"): 1, coco.index("person"): 2}, 0, None)


def test_spellings_that_the_data_tells_apart_are_not_joined():
    assert match_classes(Pretrained("a run", {}, ["a", "b"]), 2, ["A", "a", "B"], True).rows == [None, 0, 1]

"""Carrying over what the weights have learned about each class, when the data has other classes or another order."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.coco import NO_CLASS, coco_classes
from memdet.models.pretrained.sources import Pretrained

MOST_NAMED = 5  # classes in a note
# The names of a class layer's bias. A softmax has a last row for the background, and a sigmoid as a rule has none.
SOFTMAX_BIAS = r"(cls_score|class_labels_classifier(\.layers\.2)?)\.bias$"
SIGMOID_BIAS = "class_embed.bias"


@dataclass(frozen=True)
class ClassMatch:
    """Which row of the weights' class layers belongs to each class of the data."""

    rows: list[int | None]  # None for a class that the weights do not know
    known_count: int  # of the weights' classes
    spare_rows: list[int]  # of the classes that the weights have learned, and that the data lacks
    note: str  # tells the user what is kept

    @property
    def keeps_any(self) -> bool:
        return any(row is not None for row in self.rows)


def match_classes(pretrained: Pretrained, known_count: int, classes: Sequence[str], may_reset: bool) -> ClassMatch:
    """Match the data's classes with the weights' by name.

    `known_count` is the number of classes in the weights' layers, less any row for the background. Without
    `may_reset`, as when weights are only scored, both must have the same classes.
    """
    known = pretrained.classes or []
    has_names = len(known) == known_count > 0
    if not has_names and known_count == len(classes):
        note = "The class layers are kept: the weights have as many classes as this data, though no names."
        return ClassMatch(list(range(known_count)), known_count, [], note)

    # A published detector's file has no names, or transformers' stand-ins for them.
    if not has_names or (has_no_names(known) and set(known).isdisjoint(classes)):
        known = coco_classes(known_count) or [""] * known_count
    rows = _rows_by_name(known, classes)
    kept = set(rows)
    # COCO's unused ids have learned to score next to nothing.
    spare_rows = [row for row, name in enumerate(known) if row not in kept and name != NO_CLASS]
    new = [name for name, row in zip(classes, rows, strict=True) if row is None]

    if new and not may_reset:
        raise WeightsError(
            f"{pretrained.name} is no detector of these classes: the scores of {_listed(new)} would be random."
        )
    if spare_rows and not may_reset:  # dropping classes would raise the others' scores, and so score another model
        raise WeightsError(
            f"{pretrained.name} knows {known_count} classes, and this data has {len(rows)} of them. "
            "Score it with `memdet eval RUN --data DATA`, where RUN is a run's folder or a preset's name."
        )
    return ClassMatch(rows, known_count, spare_rows, _note(classes, new))


def all_classes(pretrained: Pretrained) -> list[str]:
    """Name every class of a detector. One whose files have no names is taken for COCO's if it has as many."""
    if pretrained.classes and not has_no_names(pretrained.classes):
        return pretrained.classes
    for name, tensor in pretrained.tensors.items():
        if re.search(SOFTMAX_BIAS, name) or name == SIGMOID_BIAS:
            has_background = name != SIGMOID_BIAS or pretrained.config.get("background_row") is True
            count = tensor.numel() - has_background
            return coco_classes(count) or [f"class_{index}" for index in range(count)]
    raise WeightsError(f"{pretrained.name} is no detector: it has no class layer. Give it to `memdet train --weights`.")


def take_rows(theirs: Tensor, own: Tensor, rows: Sequence[int | None]) -> Tensor:
    """Return `own`, (K, ...), with the given rows of `theirs` in place of its own. A row of None stays as it is."""
    if theirs.shape[1:] != own.shape[1:] or len(rows) != len(own):
        return theirs  # of another model, which loading then reports
    own_rows = [place for place, row in enumerate(rows) if row is not None]
    their_rows = [row for row in rows if row is not None]
    result = own.detach().to("cpu", copy=True)
    result[own_rows] = theirs[their_rows].to(result)
    return result


def has_no_names(classes: Sequence[str]) -> bool:
    """Say whether these are what transformers writes for a model that was given no names."""
    return all(re.fullmatch(r"LABEL_\d+", name) for name in classes)


def _rows_by_name(known: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return each class's row among the `known` ones.

    `Traffic_Light` matches `traffic light`, unless either list has two names that differ only in that way.
    """
    if list(known) == list(classes):  # a name may stand twice, as COCO's unused ids do
        return list(range(len(known)))
    row_of_name = {name: row for row, name in enumerate(known)}
    their_spellings = Counter(map(_spelling, known))
    own_spellings = Counter(map(_spelling, classes))
    row_of_spelling = {}
    for row, name in enumerate(known):
        spelling = _spelling(name)
        if their_spellings[spelling] == own_spellings[spelling] == 1:
            row_of_spelling[spelling] = row
    return [row_of_name.get(name, row_of_spelling.get(_spelling(name))) for name in classes]


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold())


def _note(classes: Sequence[str], new: Sequence[str]) -> str:
    if not new:
        return "The class layers are kept: the weights know every class of this data."
    if len(new) == len(classes):
        return f"The class layers are reset for the {len(classes)} classes of this data."
    kept = [name for name in classes if name not in new]
    return f"The class layers are kept for {_listed(kept)}, and are new for {_listed(new)}."


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        return f"{shown} and {len(names) - MOST_NAMED} more"
    return shown

"""Loading weights into a model that memdet knows nothing about, by the tensors' names and shapes."""

from collections.abc import Sequence

from torch import nn

from memdet.errors import WeightsError
from memdet.models.pretrained.loading import fresh_note, load_exactly, unused_note
from memdet.models.pretrained.sources import KEYWORDS, Pretrained, read_pretrained


def load_by_name(model: nn.Module, source: str | Pretrained, classes: Sequence[str], may_reset: bool) -> list[str]:
    """Take each tensor that fits, and return notes that list the others. `may_reset` allows for there to be any."""
    pretrained = read_source(model, source)
    own = model.state_dict()
    fitting = {}
    for name, tensor in pretrained.tensors.items():
        if name in own and tensor.shape == own[name].shape:
            fitting[name] = tensor
    if not fitting:
        raise WeightsError(
            f"{pretrained.name} holds none of this model's tensors. The model has names such as '{next(iter(own))}', "
            f"and the file such as '{next(iter(pretrained.tensors))}'."
        )

    notes = []
    if pretrained.classes is not None and list(pretrained.classes) != list(classes):
        difference = f"{pretrained.name} has learned other classes than this data's, or has them in another order."
        if not may_reset:
            raise WeightsError(f"{difference} Score it with `memdet eval RUN --data DATA`, which matches them by name.")
        notes.append(f"{difference} Its class layers have to learn them anew.")

    fresh = [name for name in own if name not in fitting]
    load_exactly(model, fitting, pretrained.name, fresh, may_reset)
    notes += [fresh_note(fresh), unused_note(name for name in pretrained.tensors if name not in own)]
    return list(filter(None, notes))


def read_source(model: nn.Module, source: str | Pretrained) -> Pretrained:
    """Read what `--weights` names, for a model that has no published weights."""
    if isinstance(source, Pretrained):
        return source
    if source in KEYWORDS:
        raise WeightsError(
            f"{type(model).__name__} has no published '{source}' weights. Give --weights a file or a run, or give "
            "--weights none to keep the weights that its constructor makes."
        )
    return read_pretrained(source)

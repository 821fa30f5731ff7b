"""Loading weights into a model that memdet knows nothing about, by the tensors' names and shapes."""

from collections.abc import Sequence

from torch import nn

from memdet.errors import WeightsError
from memdet.models.pretrained.loading import fresh_note, unused_note
from memdet.models.pretrained.sources import KEYWORDS, Pretrained, read_pretrained


def load_by_name(model: nn.Module, source: str | Pretrained, classes: Sequence[str], may_reset: bool) -> list[str]:
    """Take each tensor that fits, and return notes that list the others. `may_reset` allows for there to be any."""
    pretrained = read_source(model, source)
    notes = []
    if pretrained.classes is not None and list(pretrained.classes) != list(classes):
        difference = f"{pretrained.name} has learned other classes than this data's, or has them in another order."
        if not may_reset:
            raise WeightsError(f"{difference} Score it with `memdet eval RUN --data DATA`, which matches them by name.")
        notes.append(f"{difference} Its class layers have to learn them anew.")

    own = model.state_dict()
    offered = {}
    for name, tensor in pretrained.tensors.items():
        if not tensor.isfinite().all():
            raise WeightsError(f"{pretrained.name} is damaged: '{name}' holds NaN or infinite values.")
        if name not in own or tensor.shape == own[name].shape:
            offered[name] = tensor
    # PyTorch's own loading lets each module rename the tensors of its earlier versions, as torchvision's do.
    try:
        result = model.load_state_dict(offered, strict=False)
    except RuntimeError as error:
        raise WeightsError(f"{pretrained.name} does not fit this model: {' '.join(str(error).split())}") from error

    fresh = result.missing_keys
    if len(result.unexpected_keys) == len(offered):
        raise WeightsError(
            f"{pretrained.name} holds none of this model's tensors. The model has names such as '{next(iter(own))}', "
            f"and the file such as '{next(iter(pretrained.tensors))}'."
        )
    if fresh and not may_reset:
        raise WeightsError(
            f"{pretrained.name} was not made for this model: it lacks {len(fresh)} tensors ({fresh[0]})."
        )
    notes += [fresh_note(fresh), unused_note(result.unexpected_keys)]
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

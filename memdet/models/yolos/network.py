"""Building transformers' `YolosForObjectDetection`, and running its blocks one by one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import PATCH
from memdet.models.set_prediction.layers import multi_head_attention
from memdet.models.yolos.spec import YolosSpec

MID_POSITIONS = "vit.encoder.mid_position_embeddings"
HUB_NAMES = ((r"\.interpolation\.mid_position", ".mid_position"),)


def build_network(spec: YolosSpec) -> nn.Module:
    from transformers import YolosConfig, YolosForObjectDetection  # takes seconds, which loading a config should not

    options: dict[str, Any] = {
        "hidden_size": spec.width,
        "intermediate_size": 4 * spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "image_size": list(spec.position_size),
        "patch_size": PATCH,
        "num_detection_tokens": spec.detection_tokens,
        "use_mid_position_embeddings": spec.mid_positions,
        "num_labels": spec.num_classes,
        "attn_implementation": "sdpa",
    }
    network = YolosForObjectDetection(YolosConfig(**options))
    # transformers starts these at zero, where all detection tokens would stay equal for ever.
    nn.init.normal_(network.vit.embeddings.detection_tokens, std=0.02)
    nn.init.normal_(network.vit.embeddings.position_embeddings, std=0.02)
    return network


@contextmanager
def blocks_run_by(execution: Execution, blocks: nn.ModuleList, num_queries: int) -> Iterator[None]:
    """Send each block's forward through `execution.run`, which can recompute some of them.

    transformers' own switch recomputes all blocks or none. Within this context the last block returns only the
    detection tokens, since nothing reads the others.
    """

    def run(part: str, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return execution.run(part, partial(forward, **options), *arguments)

    for index, block in enumerate(blocks):
        if block is blocks[-1]:
            forward = partial(_last_block, block, num_queries)
        else:
            forward = partial(execution.target.kernel(type(block).forward), block)
        block.forward = partial(run, f"block{index}", forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for block in blocks:
            del block.forward  # which uncovers the class's own method again


def _last_block(block: Any, num_queries: int, tokens: Tensor, **_: Any) -> Tensor:
    """Return `block(tokens)[:, -num_queries:]`, (B, Q, C). The other tokens serve only as keys and values."""
    attention = block.attention.attention
    normalised = block.layernorm_before(tokens)
    query = attention.query(normalised[:, -num_queries:])
    key = attention.key(normalised)
    value = attention.value(normalised)
    attended = multi_head_attention(query, key, value, attention.attention_head_size)

    tokens = tokens[:, -num_queries:] + block.attention.output.dense(attended)
    hidden = block.intermediate(block.layernorm_after(tokens))
    return tokens + block.output.dense(hidden)

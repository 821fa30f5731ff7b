import itertools

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import VitDetConfig, VitDetModel

from memdet.execution import DeviceProfile, Execution
from memdet.models.vitdet import attention, cpu_attention

TARGETS = {"cpu": DeviceProfile(), "cuda": DeviceProfile("cuda", (8, 6)), "chunked": DeviceProfile(attention="chunked")}


def transformers_name(name):
    name = name.replace("patch_embed.proj", "embeddings.projection").replace("blocks.", "encoder.layer.")
    return name.replace("pos_embed", "embeddings.position_embeddings").replace(".attn.", ".attention.")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", [(96, 96), (80, 160)])
def test_outputs_and_gradients_equal_transformers_vitdet(target, size, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 7)
    ours = tiny.model(drop_path=0.0).backbone.net.double()
    config = VitDetConfig(
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=96,
        pretrain_image_size=48,
        window_size=3,
        window_block_indices=[0, 2],
        use_relative_position_embeddings=True,
    )
    theirs = VitDetModel(config).double()
    theirs.load_state_dict({transformers_name(name): value for name, value in ours.state_dict().items()})
    pixels = torch.randn(2, 3, *size, dtype=torch.float64)

    found, expected = ours(pixels, Execution(TARGETS[target])), theirs(pixels).last_hidden_state
    upstream = torch.randn_like(expected)
    found.backward(upstream)
    expected.backward(upstream)

    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    for name, parameter in ours.named_parameters():
        wanted = theirs.get_parameter(transformers_name(name)).grad
        assert wanted.any(), name
        torch.testing.assert_close(parameter.grad, wanted, rtol=1e-8, atol=1e-9, msg=name)


@pytest.mark.parametrize("target", TARGETS)
def test_a_class_token_sees_every_window_and_is_seen_from_each(target):
    qkv, tables = torch.randn(2, 1 + 4 * 6, 48).double(), (torch.randn(3, 8).double(), torch.randn(3, 8).double())
    query, key, value = qkv.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    scores = query @ key.mT / 8**0.5
    cells = list(enumerate(itertools.product(range(4), range(6)), 1))
    for (i, (y, x)), (j, (v, u)) in itertools.product(cells, cells):
        together = (y // 2, x // 2) == (v // 2, u // 2)
        scores[:, :, i, j] += query[:, :, i] @ (tables[0][y - v + 1] + tables[1][x - u + 1]) if together else -torch.inf

    found = attention.windowed_attention(qkv, (4, 6), 2, tables, 2, None, TARGETS[target])

    torch.testing.assert_close(found, (scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("class_tokens", [0, 1])
def test_the_cpus_tiles_give_the_outputs_and_gradients_of_plain_attention(class_tokens, monkeypatch):
    monkeypatch.setattr(cpu_attention, "QUERIES_AT_ONCE", 50)
    monkeypatch.delattr(attention, "_folded")
    qkv = torch.randn(2, class_tokens + 12 * 13, 72, dtype=torch.float64, requires_grad=True)
    tables = [torch.randn(length, 8, dtype=torch.float64, requires_grad=True) for length in (23, 25)]
    upstream = torch.randn(2, qkv.shape[1], 24, dtype=torch.float64)

    def results(target):
        mixed = attention.windowed_attention(qkv, (12, 13), 3, tables, 0, None, TARGETS[target])
        return mixed, torch.autograd.grad(mixed, [qkv, *tables], upstream)

    torch.testing.assert_close(results("cpu"), results("chunked"), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("head_width", "grid"), [(64, (14, 14)), (80, (14, 14)), (64, (5, 6)), (20, (3, 3))])
def test_a_card_is_handed_only_what_its_fused_kernel_accepts(head_width, grid, monkeypatch):
    calls = []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *qkv, **options: calls.append((qkv, options)) or qkv[2]
    )
    tables = torch.randn(27, head_width), torch.randn(27, head_width)
    target = DeviceProfile("cuda", (8, 6), precision="bf16")
    with target.autocast(torch.device("cpu")):
        attention.grid_attention(torch.randn(1, *grid, 6 * head_width).bfloat16(), 2, *tables, target)

    ((qkv, options),) = calls
    assert options == {"scale": 1.0}
    for tensor in qkv:
        assert (tensor.ndim, tensor.dtype, tensor.stride(-1), tensor.storage_offset()) == (4, torch.bfloat16, 1, 0)
        assert all(number % 8 == 0 for number in (tensor.shape[-1], *tensor.stride()[:-1]))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        made = result if isinstance(result, tuple | list) else [result]
        self.elements = max([self.elements, *(part.numel() for part in made if isinstance(part, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("target", "head_width"), [("cpu", 96), ("cpu", 16), ("chunked", 16)]
)  # folded, tiled, chunked
def test_no_tensor_has_a_score_for_every_pair_of_tokens(target, head_width):
    side = 48
    qkv = torch.randn(1, side, side, 3 * head_width, requires_grad=True)
    tables = torch.randn(2, 2 * side - 1, head_width)
    with LargestTensor() as largest:
        attention.grid_attention(qkv, 1, *tables, TARGETS[target]).sum().backward()
    assert largest.elements < side**4 / 4


def test_taps_sum_the_normalised_outputs_of_evenly_spaced_blocks():
    vit, outputs = tiny.model(depth=6, taps=3, class_token=True).backbone.net.eval(), []
    for block in vit.blocks:
        block.register_forward_hook(lambda _, __, output: outputs.append(output[:, 1:]))
    found = vit(torch.randn(1, 3, 32, 48), Execution())
    torch.testing.assert_close(found.flatten(2).mT, sum(F.layer_norm(outputs[index], (32,)) for index in (1, 3, 5)))


def test_drop_path_drops_at_its_rate_and_scales_what_it_keeps():
    vit = tiny.model(depth=2, drop_path=0.25).backbone.net
    with torch.no_grad():
        for parameter in vit.parameters():
            parameter.zero_()
        vit.blocks[1].mlp.fc2.bias.fill_(1)
        added = vit(torch.zeros(2000, 3, 16, 16), Execution(), vit.draw_keep_mask(range(2000)))[:, 0, 0, 0]
    assert added.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (added == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)

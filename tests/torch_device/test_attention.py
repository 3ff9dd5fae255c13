"""Fused attention against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import smalt.torch
from smalt import _core
from support import TOLERANCE, gradients_of, is_emulated, moved, sycl_tiles, values

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def backend_of(device):
    return smalt.torch.get_device_properties(device).name.partition(":")[0]


def has_tiles(device):
    return backend_of(device) == "cuda" or sycl_tiles(smalt.torch.get_device_properties(device))


def padding_mask(queries, keys):
    """As for a causal model whose second sequence is padded in front, so some rows see nothing."""
    visible = torch.ones(2, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    visible[1, :, :, : keys - queries + 3] = False
    return visible


CASES = {
    "plain": lambda queries, keys: {},
    "causal": lambda queries, keys: {"is_causal": True, "scale": 0.3},
    "padded": lambda queries, keys: {"attn_mask": padding_mask(queries, keys)},
    "biased": lambda queries, keys: {"attn_mask": torch.randn(keys)[None]},
    "shared heads": lambda queries, keys: {"enable_gqa": True, "is_causal": True},
    "shared and biased": lambda queries, keys: {
        "enable_gqa": True,
        "attn_mask": torch.randn(4, keys, queries).mT,
    },
}


def always_fused():
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)


def attention_variants(report):
    return {kernel.variant for kernel in report.kernels if "Attention" in kernel.name}


def assert_close(found, expected, dtype):
    for ours, theirs in zip(found, expected, strict=True):
        allowed = TOLERANCE[dtype] * max(theirs.abs().max().item(), 0.1)
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=allowed)


def check(case, dtype, device, queries, keys, features, value_features):
    options = CASES[case](queries, keys)
    heads = 2 if "enable_gqa" in options else 4
    query = values(2, queries, 4, features, dtype=dtype).transpose(1, 2)
    key, value = (values(2, heads, keys, n, dtype=dtype) for n in (features, value_features))

    def results(convert):
        inputs, given = [convert(x) for x in (query, key, value)], dict(options)
        if (mask := options.get("attn_mask")) is not None:
            mask = mask.to(dtype).to(inputs[0]) if mask.is_floating_point() else mask
            given["attn_mask"] = mask.to(inputs[0].device)
        output = F.scaled_dot_product_attention(*inputs, **given)
        return output, *gradients_of(output, inputs)

    with smalt.profile() as report, always_fused():
        found = results(lambda x: moved(x, device))
    backend = backend_of(device)
    is_tuned = backend == "cpu" or (dtype != torch.float32 and has_tiles(device))
    variants = attention_variants(report)
    assert variants
    assert ("portable" in variants) == (smalt.settings.portable or not is_tuned)
    assert found[0].transpose(1, 2).is_contiguous()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(found, results(lambda x: x.detach().double().requires_grad_()), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, dtype, device):
    shapes = [(128, 128, 64, 64), (77, 203, 64, 64), (150, 33, 24, 40), (1, 131, 64, 64)]
    for shape in [(9, 11, 3, 4), (1, 9, 3, 4)] if is_emulated(device) else shapes:
        check(case, dtype, device, *shape)


@pytest.mark.parametrize("case", CASES)
def test_the_portable_kernel(case, device):
    with smalt.settings.override(portable=True):
        check(case, torch.float32, device, *((5, 3) if is_emulated(device) else (45, 37)), 5, 7)


@pytest.mark.huge
@pytest.mark.parametrize("features", [8, 80, 128, 256])
@pytest.mark.parametrize("case", ["padded", "shared heads"])
def test_long_sequences_and_wide_heads(case, features, device):
    check(case, torch.bfloat16, device, 700, 1031, features, features)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed(dtype, device):
    """With the identity for values, the output shows the weights that were kept."""
    queries, keys = (40, 16) if is_emulated(device) else (150, 136)
    query, key = values(1, 2, queries, 8, dtype=dtype), values(1, 2, keys, 8, dtype=dtype)
    value = torch.eye(keys, dtype=dtype).repeat(1, 2, 1, 1).requires_grad_()
    inputs = [moved(x, device) for x in (query, key, value)]

    def attend():
        with always_fused():
            return F.scaled_dot_product_attention(*inputs, dropout_p=0.25, scale=0.1)

    state = torch.smalt.get_rng_state(device)
    output, later = attend(), attend()
    torch.smalt.set_rng_state(state, device)
    with smalt.settings.override(portable=True):
        kept = attend().cpu() != 0
    assert torch.equal(output.cpu() != 0, kept)
    spread = 4 * 0.5 / kept.numel() ** 0.5
    assert kept.float().mean().item() == pytest.approx(0.75, abs=spread)
    for other in later.cpu() != 0, kept.roll(1, 1), kept.roll(1, 2), kept.roll(1, 3):
        assert (kept & other).float().mean().item() == pytest.approx(0.75**2, abs=2 * spread)

    exact = [x.detach().double().requires_grad_() for x in (query, key, value)]
    expected = ((exact[0] @ exact[1].mT * 0.1).softmax(3) * kept / 0.75) @ exact[2]
    found = output, *gradients_of(output, inputs)
    assert_close(found, (expected, *gradients_of(expected, exact)), dtype)


def test_the_lowest_finite_bias_hides_keys_as_on_the_cpu(device):
    x = values(1, 1, 8, 8, dtype=torch.bfloat16).detach()
    bias = torch.full((8, 8), torch.finfo(x.dtype).min, dtype=x.dtype).triu()
    found = F.scaled_dot_product_attention(*(each.to(device) for each in (x, x, x, bias)))
    expected = F.scaled_dot_product_attention(*(each.float() for each in (x, x, x, bias)))
    assert_close([found], [expected.double()], x.dtype)


def test_a_new_length_compiles_nothing_and_holds_no_scores(device):
    def step(length):
        x = torch.ones(1, 1, length, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
        output = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        with smalt.profile() as report:
            torch.ops.aten._scaled_dot_product_fused_attention_overrideable(x, x, x)
        assert sum(kernel.launches for kernel in report.kernels) == 1
        output.backward(output.detach())

    found, length = smalt.torch.get_device_properties(device), 64 if is_emulated(device) else 1000
    step(8)
    torch.smalt.synchronize(device)  # Kernels compile in the background until then.
    compilations = _core.compile_stats().compilations
    _core.reset_peak_memory(found)
    step(length)
    held = _core.memory_stats(found)
    assert _core.compile_stats().compilations == compilations
    assert held.peak_in_use - held.in_use < 2 * length**2


def test_the_unfused_form_serves_what_the_fused_one_cannot(device):
    x = values(1, 2, 4, 8, dtype=torch.bfloat16).detach().to(device).requires_grad_()
    bias = torch.zeros(4, 4, dtype=x.dtype, device=device, requires_grad=True)
    with smalt.profile() as report:
        F.scaled_dot_product_attention(x, x, x, bias).sum().backward()
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(x, x, x)
        assert F.scaled_dot_product_attention(x[:, :, :0], x, x).shape == (1, 2, 0, 8)
        with pytest.raises(RuntimeError, match=r"cannot be multiplied|size"):
            F.scaled_dot_product_attention(x, x[..., :4], x)
    assert bias.grad.abs().max() > 0
    assert not attention_variants(report)


@pytest.mark.slow
def test_tracers_keep_sizes_symbolic(device):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True).contiguous().view(-1)

    def sample(batch, length):
        return values(batch, length, 2, 8, dtype=torch.float16).to(device).transpose(1, 2)

    free = {0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}
    exported = torch.export.export(Attend(), (sample(4, 5),), dynamic_shapes=(free,)).module()
    compiled = torch.compile(Attend(), backend="aot_eager", dynamic=True, fullgraph=True)
    compiled(sample(4, 5))
    x = sample(3, 7)
    expected = Attend()(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = compiled(x)
    assert torch.equal(exported(x), expected)
    assert torch.equal(found, expected)
    assert torch.equal(*(gradients_of(y, [x])[0] for y in (found, expected)))

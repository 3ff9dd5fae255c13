"""Attention against float64. In 16 bits on CUDA, cuDNN runs it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import smalt.torch
from support import TOLERANCE, gradients_of, is_emulated, moved, values


def is_cuda(device):
    return smalt.torch.get_device_properties(device).name.startswith("cuda")


def padding_mask(queries, keys):
    """As for a causal model whose second sequence is padded in front, so some rows see nothing."""
    visible = torch.ones(2, 1, queries, keys, dtype=torch.bool).tril()
    visible[1, :, :, :5] = False
    return visible


CASES = {
    "plain": lambda queries, keys: {},
    "causal": lambda queries, keys: {"is_causal": True, "scale": 0.3},
    "padded": lambda queries, keys: {"attn_mask": padding_mask(queries, keys)},
    "biased": lambda queries, keys: {"attn_mask": torch.randn(keys)[None]},
    "shared heads": lambda queries, keys: {"enable_gqa": True, "is_causal": True},
}


def fused_at_any_size():
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)


def attention_kernels(report):
    return {kernel.name for kernel in report.kernels if "Attention" in kernel.name}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, dtype, device):
    shapes = [(17, 19, 8)] if is_emulated(device) else [(128, 128, 64), (77, 203, 64), (33, 33, 24)]
    for queries, keys, features in shapes:
        options = CASES[case](queries, keys)
        heads = 2 if "enable_gqa" in options else 4
        query = values(2, queries, 4, features, dtype=dtype).transpose(1, 2)
        key, value = values(2, 2, heads, keys, features, dtype=dtype)

        def results(convert, inputs=(query, key, value), options=options):
            inputs = [convert(x) for x in inputs]
            if "attn_mask" in options:
                mask = options["attn_mask"]
                mask = mask.to(dtype).to(inputs[0]) if mask.is_floating_point() else mask
                options = {"attn_mask": mask.to(inputs[0].device)}
            output = F.scaled_dot_product_attention(*inputs, **options)
            return output, *gradients_of(output, inputs)

        with smalt.profile() as report, fused_at_any_size():
            found = results(lambda x: moved(x, device))
        assert len(attention_kernels(report)) == 2 * is_cuda(device)
        expected = results(lambda x: x.detach().double().requires_grad_())
        for ours, theirs in zip(found, expected, strict=True):
            allowed = TOLERANCE[dtype] * theirs.abs().max().item()
            torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=allowed)


def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed(device):
    """With the identity for values, the output shows the weights that were kept."""
    query, key = (values(1, 2, 32, 32, dtype=torch.float16) for _ in range(2))
    value = torch.eye(32).half().repeat(1, 2, 1, 1).requires_grad_()
    inputs = [moved(x, device) for x in (query, key, value)]

    def attend():
        with fused_at_any_size():
            return F.scaled_dot_product_attention(*inputs, dropout_p=0.25)

    state = torch.smalt.get_rng_state(device)
    output, later = attend(), attend()
    torch.smalt.set_rng_state(state, device)
    assert torch.equal(attend(), output)
    assert not torch.equal(later, output)
    kept = output.cpu() != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)

    exact = [x.detach().double().requires_grad_() for x in (query, key, value)]
    expected = ((exact[0] @ exact[1].mT / 32**0.5).softmax(3) * kept / 0.75) @ exact[2]
    found = output, *gradients_of(output, inputs)
    for ours, theirs in zip(found, (expected, *gradients_of(expected, exact)), strict=True):
        allowed = TOLERANCE[torch.float16] * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=allowed)


def test_the_unfused_form_serves_what_the_fused_one_cannot(device):
    x = values(1, 2, 16, 8, dtype=torch.bfloat16).detach().to(device).requires_grad_()
    bias = torch.zeros(16, 16, dtype=x.dtype, device=device, requires_grad=True)
    with smalt.profile() as report:
        with fused_at_any_size():
            F.scaled_dot_product_attention(x, x, x, bias).sum().backward()
        F.scaled_dot_product_attention(x, x, x)
        with fused_at_any_size(), pytest.raises(RuntimeError, match=r"cannot be multiplied|size"):
            F.scaled_dot_product_attention(x, x[..., :4], x)
    assert bias.grad.abs().max() > 0
    assert not attention_kernels(report)

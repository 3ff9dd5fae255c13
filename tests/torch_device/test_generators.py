"""One seed governs every draw on the device, and none on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import smalt.torch


@pytest.mark.quick
def test_generators_can_be_seeded_saved_and_forked(device):
    def draw(generator=None):
        return torch.rand(5, device=device, generator=generator).tolist()

    torch.manual_seed(7)
    first, state, second = draw(), torch.smalt.get_rng_state(device), draw()
    assert first != second
    assert draw(torch.Generator(device).manual_seed(7)) == first
    torch.smalt.set_rng_state(state, device)
    with torch.random.fork_rng([torch.device(device).index], device_type="smalt"):
        assert draw() == second
    assert draw() == second
    stored = torch.tensor([7, 2]).view(torch.uint8)  # The format: the seed, then the blocks used.
    assert draw(torch.Generator(device).set_state(stored)) == second
    with pytest.raises(RuntimeError, match="generator"):
        draw(torch.Generator())


@pytest.mark.quick
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_dropout_and_autocast(reentrant, device):
    def block(x, weight):
        return F.dropout(F.dropout(x, 0.3) @ weight, 0.5)

    def results(run):
        torch.manual_seed(1)
        inputs = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
        with torch.autocast("smalt", torch.bfloat16):
            y = run(*inputs)
        y.sum().backward()
        return [x.cpu() for x in (y, *(x.grad for x in inputs), torch.rand(3, device=device))]

    ours = results(lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant))
    torch.testing.assert_close(ours, results(block), rtol=0, atol=0)


FALLING_BACK = {
    "poisson": lambda x, g: torch.poisson(x, g),
    "gamma": lambda x, g: torch._standard_gamma(x, g),
    "dirichlet": lambda x, g: torch._sample_dirichlet(x, g),
    "binomial": lambda x, g: torch.binomial(x, x / 6, g),
    "complex normal": lambda x, g: x.cfloat().normal_(generator=g),
    "complex normal of tensors": lambda x, g: torch.normal(x.cfloat(), 1, generator=g),
}


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize("name", FALLING_BACK)
def test_samplers_that_fall_back_follow_the_generator(name, device, monkeypatch):
    def draws(generator=None):
        return [FALLING_BACK[name](x, generator).tolist() for _ in range(2)]

    monkeypatch.delenv("SMALT_STRICT")
    x, host = torch.full([40], 3.0, device=device), torch.get_rng_state()
    smalt.torch.manual_seed_all(5)
    first, state = draws(), smalt.torch.get_rng_state(device)
    assert first[0] != first[1]
    assert draws(torch.Generator(device).manual_seed(5)) == first
    assert draws(torch.Generator(device).manual_seed(5 + 2**32)) != first
    assert torch.equal(smalt.torch.get_rng_state(device), state)
    assert torch.equal(torch.get_rng_state(), host)
    with pytest.raises(RuntimeError, match="generator"):
        draws(torch.Generator())


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_draws_that_fall_back_have_their_distribution(device, monkeypatch):
    monkeypatch.delenv("SMALT_STRICT")
    counts = torch.cat([torch.poisson(torch.full([20], 4.0, device=device)) for _ in range(200)])
    assert counts.cpu().mean() == pytest.approx(4, abs=4.5 * (4 / 4000) ** 0.5)
    assert counts.cpu().var() == pytest.approx(4, abs=4.5 * (36 / 4000) ** 0.5)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_dropout_draws_one_mask_for_any_dtype(device, monkeypatch):
    def dropped(dtype):
        smalt.torch.manual_seed_all(2)
        return F.dropout(torch.ones(50, dtype=dtype, device=device)).tolist()

    monkeypatch.delenv("SMALT_STRICT")
    assert dropped(torch.complex64) == dropped(torch.float32)

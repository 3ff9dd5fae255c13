"""Whole training steps on the device, recorded."""

import copy

import pytest
import torch
from torch import nn

import smalt


def make_step(model, x, labels):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.quick
def test_replays_train_as_calls_do_with_new_dropout_masks(device):
    layers = nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Dropout(0.3), nn.GELU(), nn.Linear(16, 5)
    start, batches = nn.Sequential(*layers), torch.randn(4, 8, 2, 6)
    ends = []
    for is_recorded in False, True:
        model, x = copy.deepcopy(start).to(device), batches[0].to(device)
        step = make_step(model, x, (torch.arange(8) % 5).to(device))
        torch.manual_seed(1)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            if is_recorded:
                step = smalt.record(step)
            else:
                step(), step()
            for values in batches:
                x.copy_(values)
                loss = step()
                after = torch.rand(3, device=device)  # The generator keeps up.
        ends.append([each.cpu() for each in (loss, after, *model.parameters())])
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_graph_keeps_a_tensor_that_only_a_library_reads(device):
    a, b = torch.randn(2, 64, 64)
    left, right = a.to(device), b.to(device)
    graph = smalt.record(lambda left=left, right=right: left @ right)
    del left, right
    litter = [torch.full((64, 64), torch.nan, device=device) for _ in range(4)]
    torch.testing.assert_close(graph().cpu(), a @ b, rtol=1e-4, atol=1e-4)
    assert all(each.isnan().all() for each in litter)


def test_a_replay_raises_a_bad_index(device):
    table, index = torch.randn(4, 3, device=device), torch.zeros(2, device=device).long()
    graph = smalt.record(lambda: table[index])
    index.fill_(4)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        graph().cpu()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x.sum().item(), "reads a result"),
        (lambda x: x.tolist(), "reads a result|PyTorch itself"),
        (lambda x: x[x.long()].repeat_interleave(x.long()), "reads a result"),
        (lambda x: x[x > 0], "reads a result"),
        (lambda x: x + torch.ones(3).to(x.device), "PyTorch itself runs aten.ones"),
        (lambda x: torch.smalt.manual_seed(0), "sets a generator's state"),
    ],
)
def test_what_a_replay_could_not_do_is_refused(device, step, message):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=message):
        smalt.record(lambda: step(x))

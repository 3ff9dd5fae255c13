"""torch.distributed on the device, between processes on this machine's loopback interface."""

import re
from pathlib import Path

import pytest
import torch

import smalt.torch
from smalt.torch._install import one_for_each_rank
from support import EXAMPLES, run_python

CHECKS = re.findall(r"def check_(\w+)", (RANKS := Path(__file__).with_name("ranks.py")).read_text())


@pytest.fixture
def back_end(device):
    return smalt.torch.get_device_properties(device).name


def assert_ranks_pass(processes, transport, back_end, folder, *backend):
    result = run_python(RANKS, processes, folder, *backend, SMALT_DEVICE=back_end)
    expected = {f"{name} {rank} {transport}" for name in CHECKS for rank in range(processes)}
    assert expected <= set(result.stdout.splitlines())


def torchrun(processes, back_end, *program):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *local, f"--nproc-per-node={processes}"]
    variables = {"SMALT_DEVICE": back_end, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    printed = run_python(*launcher, *program, **variables).stdout
    return torch.tensor([float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)])


@pytest.mark.quick
def test_two_processes_communicate_and_train_as_one(back_end, tmp_path):
    two_gpus = back_end.startswith("cuda") and torch.cuda.device_count() > 1
    assert_ranks_pass(2, "nccl" if two_gpus else "gloo", back_end, tmp_path)


@pytest.mark.slow
def test_three_processes_that_name_gloo_and_copy_through_the_host(tmp_path):
    assert_ranks_pass(3, "gloo", "emu", tmp_path, "cpu:gloo,smalt:gloo")


@pytest.mark.slow
def test_ddp_under_torch_compile(back_end, tmp_path):
    result = run_python(RANKS, 2, tmp_path, SMALT_DEVICE=back_end, ONLY_COMPILED="1")
    assert result.stdout.count("compiled") == 2


@pytest.mark.parametrize("arguments", [[1], [2, "nccl"]], ids=["alone", "two"])
def test_nccl_on_one_gpu(arguments, back_end, tmp_path):
    if not (back_end.startswith("cuda") and torch.cuda.is_available()):
        pytest.skip("NCCL needs an NVIDIA GPU, and a PyTorch for it")
    assert_ranks_pass(arguments[0], "nccl", back_end, tmp_path, *arguments[1:])


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--ddp"]], ids=["fsdp", "ddp"])
def test_the_example_under_torchrun_matches_one_process(options, back_end):
    program = [EXAMPLES / "train_sharded.py", "--steps=20", *options]
    one, two = (torchrun(processes, back_end, *program) for processes in (1, 2))
    assert two[-1] < two[0] / 2
    torch.testing.assert_close(two, one, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_libraries_under_torchrun_match_one_process(library, back_end, tmp_path):
    program = [Path(__file__).with_name("programs.py"), library, tmp_path]
    one, two = (torchrun(processes, back_end, *program) for processes in (1, 2))
    assert len(one) > 1
    torch.testing.assert_close(two, one, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_is_written_where_pytorch_prefers_another_device(
    device, tmp_path, monkeypatch
):
    from torch.distributed import checkpoint

    if not torch.cuda.is_available():
        monkeypatch.setattr(checkpoint.filesystem, "_get_available_device_type", lambda: "cpu")
        monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    checkpoint.save({"x": torch.arange(3, device=device)}, checkpoint_id=tmp_path)
    checkpoint.load(state := {"x": torch.full([3], 9, device=device)}, checkpoint_id=tmp_path)
    assert state["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("ranks", "expected"), [("", "ab"), ("1", "ab"), ("3", "aba")])
def test_every_local_rank_has_an_index(ranks, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert one_for_each_rank(list("ab")) == list(expected)

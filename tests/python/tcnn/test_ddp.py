"""The modules train under DistributedDataParallel, started by torchrun."""

import re
from pathlib import Path

import torch

from kmeans.support import run_python
from networks.support import error

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_ddp.py"


def train(processes, place, folder):
    saved = folder / f"{processes}.pt"
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    options = ["--steps=20", "--dtype=float32", f"--save={saved}"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if place == "cpu" else {}
    printed = run_python(*torchrun, EXAMPLE, *options, **hidden)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    return torch.tensor(losses), torch.load(saved)["params"]


def test_two_processes_match_one_on_the_joint_batch(place, tmp_path):
    losses, params = train(2, place, tmp_path)
    expected_losses, expected_params = train(1, place, tmp_path)
    assert losses[-1] < losses[0] / 2
    # Only the order of float32 sums differs. Half of the batch alone is off by a tenth or more.
    assert error(losses, expected_losses) < 1e-4
    assert error(params, expected_params) < 1e-4

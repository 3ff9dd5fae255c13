"""Trains a small network on the smalt device in several processes, with FSDP2 or DDP.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py

Each process takes a share of every batch, so the losses do not depend on how many there are.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import smalt.torch  # noqa: F401

BATCH = 840  # Any number of processes up to 8 divides it.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ddp", action="store_true", help="keep a whole model in each process")
    arguments = parser.parse_args()

    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    rank, processes = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    layers = [nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)]
    model = nn.Sequential(*layers).to("smalt")
    if arguments.ddp:
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*layers[::2], model):
            fully_shard(part)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, arguments.steps + 1):
        points = torch.randn(BATCH, 2)[rank::processes].to("smalt")
        loss = (model(points) - points.prod(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, arguments.steps) or step % 20 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.6f}")
    # Under FSDP2 gloo's threads outlive the group, and a busy one would abort Python's exit.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

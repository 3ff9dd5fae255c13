"""Fits a neural field on several processes, with PyTorch's DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py

Each process takes a share of every batch, so the result does not depend on how many there are.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, as Adam would, it keeps the process group for good.
from torch.nn.parallel import DistributedDataParallel

import smalt.tcnn as tcnn

ENCODING = {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 14, "per_level_scale": 1.5}
NETWORK = {"n_neurons": 64, "n_hidden_layers": 2, "activation": "SiLU"}
BATCH = 15_120  # Any number of processes up to 10 divides it.


def ripples(points):
    return torch.cos(20 * (points - 0.5).norm(dim=1, keepdim=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], help="of products")
    parser.add_argument("--save", help="where to write the state_dict")
    arguments = parser.parse_args()

    # NCCL needs a GPU for each process; gloo also serves CPUs, and processes that share a GPU.
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()

    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    field = tcnn.NetworkWithInputEncoding(
        3, 1, ENCODING, NETWORK, dtype=dtype, output_dtype=torch.float32
    )
    model = DistributedDataParallel(field)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-6)
    batches = torch.Generator().manual_seed(0)
    for step in range(1, arguments.steps + 1):
        points = torch.rand(BATCH, 3, generator=batches)[rank::processes].to(field.params.device)
        loss = (model(points) - ripples(points)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, arguments.steps) or step % 50 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}: loss {total.item() / processes:.6f}")

    if arguments.save and rank == 0:
        torch.save(field.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
    # With the model gone, this ends gloo's threads, which could otherwise abort Python's exit.
    dist.destroy_process_group()

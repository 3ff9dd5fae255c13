"""What each process of test_distributed.py checks. Usage: ranks.py PROCESSES FOLDER [BACKEND]

It forks the processes itself, so that PyTorch is imported only once. Each prints what has passed.
"""

import copy
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_map_only

SIZE, FOLDER, BACKEND = int(sys.argv[1]), sys.argv[2], (sys.argv[3:] or [None])[0]
RANKS = range(SIZE)
TOTAL = sum(RANKS) + SIZE


def assert_close(found, expected, **tolerances):
    """On the host, which spares a GPU from compiling kernels for it."""
    pair = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), (found, expected))
    torch.testing.assert_close(*pair, **tolerances)


def own(rank, *shape, dtype=torch.float32):
    """Values that differ by rank and by place, and are a multiple of rank 0's."""
    count = torch.Size(shape).numel()
    return (torch.arange(1, count + 1).view(shape) * (rank + 1)).to(dtype).to("smalt")


def blank(*shape):
    return torch.full(shape, -1.0, device="smalt")


def check_reductions(rank):
    operations = dist.ReduceOp
    factors = {operations.SUM: TOTAL, operations.AVG: TOTAL / SIZE, operations.MAX: SIZE}
    for operation, factor in factors.items():
        dist.all_reduce(x := own(rank, 5), operation)
        assert_close(x, own(0, 5).cpu() * factor)
    for dtype in (torch.bfloat16, torch.int64, torch.uint8):
        dist.all_reduce(x := own(rank, 2, dtype=dtype))
        assert_close(x, own(TOTAL - 1, 2, dtype=dtype))
    dist.reduce(x := own(rank, 3), SIZE - 1)
    if rank == SIZE - 1:
        assert_close(x, own(TOTAL - 1, 3))
    dist.reduce_scatter_tensor(x := blank(2), own(rank, SIZE, 2))
    assert_close(x, own(TOTAL - 1, SIZE, 2)[rank])
    dist.reduce_scatter(x := blank(2), list(own(rank, SIZE, 2)))
    assert_close(x, own(TOTAL - 1, SIZE, 2)[rank])


def check_moves(rank):
    everyone = torch.stack([own(other, 3) for other in RANKS])
    dist.broadcast(x := own(rank, 3), SIZE - 1)
    assert_close(x, everyone[-1])
    dist.all_gather(list(x := blank(SIZE, 3)), own(rank, 3))
    assert_close(x, everyone)
    dist.all_gather_into_tensor(x := blank(SIZE, 3), own(rank, 3))
    assert_close(x, everyone)
    x = blank(SIZE, 3)
    dist.gather(own(rank, 3), list(x) if rank == 0 else None)
    assert_close(x, everyone if rank == 0 else blank(SIZE, 3))
    dist.scatter(x := blank(3), list(everyone) if rank == 0 else None, src=0)
    assert_close(x, everyone[rank])
    dist.all_to_all_single(x := blank(SIZE, 2), own(rank, SIZE, 2))
    assert_close(x, torch.stack([own(other, SIZE, 2)[rank] for other in RANKS]))
    parts = [blank(rank + 1, 2) for _ in RANKS]
    dist.all_to_all(parts, [own(rank, other + 1, 2) for other in RANKS])
    assert_close(parts, [own(other, rank + 1, 2) for other in RANKS])
    dist.all_gather_object(objects := [None] * SIZE, {"rank": rank})
    assert objects == [{"rank": other} for other in RANKS]
    dist.barrier()
    dist.barrier(device_ids=[rank])


def check_strided_tensors(rank):
    whole = own(rank, 4, 4)
    dist.all_reduce(whole[:, ::2])
    assert_close(whole[:, ::2], own(TOTAL - 1, 4, 4)[:, ::2])
    assert_close(whole[:, 1::2], own(rank, 4, 4)[:, 1::2])
    dist.all_gather(list((x := blank(3, SIZE)).T), own(rank, 3, 2)[:, 1])
    assert_close(x.T, torch.stack([own(other, 3, 2)[:, 1] for other in RANKS]))
    dist.broadcast(weight := nn.Parameter(own(rank, 2, 3).T), 0)
    assert_close(weight.data, own(0, 2, 3).T)


def check_asynchronous_calls(rank):
    xs = [own(rank, 6)[::2] for _ in range(4)]
    works = [dist.all_reduce(x, async_op=True) for x in xs]
    works[0].wait()
    while not works[1].is_completed():
        pass
    assert works[2].get_future().wait()[0].data_ptr() == xs[2].data_ptr()
    doubled = works[3].get_future().then(lambda done: 2 * done.value()[0]).wait()
    assert_close([*xs[:3], doubled / 2], [own(TOTAL - 1, 6)[::2]] * 4)
    with dist._coalescing_manager():
        for x in (xs := [own(rank, 2), own(rank, 3)]):
            dist.all_reduce(x)
    assert_close(xs, [own(TOTAL - 1, 2), own(TOTAL - 1, 3)])
    x = functional.all_gather_tensor(own(rank, 1), 0, dist.group.WORLD)
    assert_close(x + 0, own(0, SIZE))


def check_order_on_streams(rank):
    """The device is still making the values when the call is made, on a stream of our own."""
    size = 1 << 24 if torch.smalt.get_device_properties().kind == "gpu" else 64
    for asynchronous in (False, True):
        with torch.smalt.stream(torch.smalt.Stream()):
            x = torch.zeros(size, device="smalt")
            for _ in range(100):
                x += rank + 1
            work = dist.all_reduce(x, async_op=asynchronous)
            if asynchronous:
                work.wait()
            assert x.cpu().aminmax() == (100 * TOTAL, 100 * TOTAL)


def check_messages(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    if SIZE > 1 or "nccl" in dist.get_backend():  # gloo sends nothing to its own rank.
        x = blank(4, 2)
        ring = [
            dist.P2POp(dist.isend, own(rank, 4), after),
            dist.P2POp(dist.irecv, x[:, 1], before),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert_close(x.T, torch.stack([blank(4), own(before, 4)]))
    if rank == 0 and SIZE > 1:
        dist.send(own(5, 3), 1)
        dist.irecv(x := blank(3), 1).wait()
        assert_close(x, own(6, 3))
    elif rank == 1:
        dist.recv(x := blank(3), 0)
        assert_close(x, own(5, 3))
        dist.isend(own(6, 3), 0).wait()


def check_other_groups(rank):
    last = dist.new_group([SIZE - 1])
    if rank == SIZE - 1:
        dist.all_reduce(x := own(rank, 2), group=last)
        assert_close(x, own(rank, 2))
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(x := own(rank, 2), group=gloo)
    dist.all_reduce(host := own(rank, 2).cpu(), group=gloo if BACKEND == "nccl" else None)
    assert_close([x.cpu(), host], [own(TOTAL - 1, 2).cpu()] * 2)


def trained(model, share, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in torch.randn(3, 12, 4, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(x[share].to(device)).float().sub(1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def network(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7, bias=False), middle, nn.Tanh(), nn.Linear(7, 3))


def check_ddp(rank):
    alone = network(nn.BatchNorm1d(7))
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).to("smalt")
    parallel = nn.parallel.DistributedDataParallel(ours, device_ids=[rank], bucket_cap_mb=1e-5)
    trained(parallel, slice(rank, None, SIZE), "smalt")
    assert_close(ours.cpu().state_dict(), trained(alone, slice(None), "cpu").state_dict())


class Layers(nn.ModuleList):
    """Within DDP, Dynamo compiles only a program's own code."""

    def forward(self, x):
        for layer in self:
            x = layer(x).tanh()
        return x


def train_compiled(rank):
    """Dynamo splits the graph at the buckets. It is slow to start, so this runs only on request."""
    torch.manual_seed(0)
    alone = Layers(nn.Linear(n, 600, bias=False) for n in (4, 600, 600))
    ours = copy.deepcopy(alone).to("smalt")
    parallel = nn.parallel.DistributedDataParallel(ours, device_ids=[rank], bucket_cap_mb=1)
    trained(torch.compile(parallel, mode="reduce-overhead"), slice(rank, None, SIZE), "smalt")
    assert "smalt.torch._compiler.replay" in sys.modules
    assert_close(ours.cpu().state_dict(), trained(alone, slice(None), "cpu").state_dict())


def check_fsdp(rank):
    expected = trained(network(nn.LayerNorm(7)), slice(None), "cpu").state_dict()
    for dtype, tolerance in ((torch.bfloat16, 2e-2), (torch.float32, 1e-5)):
        model = network(nn.LayerNorm(7)).to("smalt")
        for part in (model[0], model[3], model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(dtype))
        state = trained(model, slice(rank, None, SIZE), "smalt").state_dict()
        whole = {name: shard.full_tensor().cpu() for name, shard in state.items()}
        assert_close(whole, expected, rtol=0, atol=tolerance)
    checkpoint.save(state, checkpoint_id=f"{FOLDER}/checkpoint")
    loaded = {name: torch.zeros_like(shard) for name, shard in state.items()}
    checkpoint.load(loaded, checkpoint_id=f"{FOLDER}/checkpoint")
    assert all(loaded[name].to_local().equal(shard.to_local()) for name, shard in state.items())


CHECKS = {name[6:]: check for name, check in globals().items() if name.startswith("check_")}
if "ONLY_COMPILED" in os.environ:
    CHECKS = {"compiled": train_compiled}


def run(rank):
    if BACKEND == "nccl":  # It lets ranks share a GPU only if it takes them for different hosts'.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    import smalt.torch  # noqa: F401

    torch.accelerator.set_device_index(rank)
    store = dist.FileStore(f"{FOLDER}/store", SIZE)
    dist.init_process_group(
        BACKEND, store=store, rank=rank, world_size=SIZE, timeout=timedelta(seconds=120)
    )
    transport = dist.group.WORLD._get_backend(torch.device("smalt")).name()
    for name, check in CHECKS.items():
        check(rank)
        os.write(1, f"{name} {rank} {transport}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(LOCAL_WORLD_SIZE=str(SIZE), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # At the first failure this ends the other ranks, which would otherwise wait for that one.
    torch.multiprocessing.start_processes(run, nprocs=SIZE, start_method="fork")

"""The models and losses of the `jobs` workloads. Each is checked against its `to_torch()`."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, func, nn

from smalt import tcnn
from smalt._bench import (
    Notes,
    Result,
    compile_seconds,
    count_text,
    median_seconds,
    median_within,
    seconds_of,
    time_peer,
)
from smalt._bench._fields import (
    along_rays,
    grid_config,
    has_tinycudann,
    mlp_config,
    require_close,
    tinycudann,
)
from smalt._core import Device
from smalt.tcnn.modules import Module

_BATCHES = 4
_CHECKED_ROWS = 2048
_FEWER_ROWS_ON_A_CPU = 32
# ReLUs near zero flip.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 0.2}

Loss = Callable[[Any, Tensor], Tensor]


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def squares(model: Any, x: Tensor) -> Tensor:
    y: Tensor = model(x).float()
    return nn.functional.mse_loss(y, x[:, : y.shape[1]])


def poisson(model: Any, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    gradient = _slope(model(x).float(), x)
    laplacian = _slope(gradient[:, 0], x)[:, 0] + _slope(gradient[:, 1], x)[:, 1]
    return (laplacian - 1).square().mean()


def _poisson_by_derivatives(model: Any, x: Tensor) -> Tensor:
    if not isinstance(model, Module):
        return poisson(model, x)
    return (model.derivatives(x, order=2)[2].sum(2) - 1).square().mean()


def eikonal(model: Any, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    distance = model(x).float()
    loss: Tensor = (_slope(distance, x).norm(dim=1) - 1).square().mean() + distance.abs().mean()
    return loss


@dataclass(frozen=True)
class Job:
    """A module, and what is timed on it."""

    inputs: int
    outputs: int
    log2_rows: int
    network: dict[str, Any] | None
    encoding: dict[str, Any] | None = None
    dtype: torch.dtype = torch.float16  # Of products.
    loss: Loss = squares
    tasks: tuple[str, ...] = ("train", "infer")
    remark: str = ""
    against_tcnn: bool = False
    recorded: dict[str, float] = field(default_factory=dict)  # Seconds, on an H100 SXM.

    def module(self, dtype: torch.dtype) -> Module:
        if self.network is None:
            return tcnn.Encoding(self.inputs, self.encoding or {}, dtype=dtype)
        encoding = self.encoding or {"otype": "Identity"}
        return tcnn.NetworkWithInputEncoding(
            self.inputs,
            self.outputs,
            encoding,
            self.network,
            dtype=dtype,
            output_dtype=torch.float32,
        )

    def batch(self, rows: int) -> Tensor:
        return along_rays(rows // 64, 64) if self.encoding else torch.rand(rows, self.inputs)


_TRAIN = ("train",)
_PINN = Job(2, 1, 17, mlp_config(64, 4) | {"activation": "Tanh"}, loss=poisson, tasks=_TRAIN)
_BY_DERIVATIVES = replace(_PINN, loss=_poisson_by_derivatives, remark="by derivatives")
_NEUS = Job(
    3,
    1,
    18,
    mlp_config(64, 2) | {"activation": "Softplus"},
    grid_config(16, 19, 2048, interpolation="Smoothstep"),
    loss=eikonal,
    tasks=_TRAIN,
    against_tcnn=True,
    recorded={"tiny-cuda-nn's grid and torch.nn": 7.15e-3},
)
_BIG_GRID = Job(
    3,
    128,
    19,
    None,
    grid_config(16, 22, 2048, coarsest=32, n_features_per_level=8),
    tasks=("infer",),
    against_tcnn=True,
    recorded={"tiny-cuda-nn": 1.85e-3},
)

JOBS = {
    "pinn": [
        replace(job, dtype=dtype)
        for job in (_PINN, _BY_DERIVATIVES)
        for dtype in (torch.float32, torch.float16)
    ],
    "neus": [_NEUS],
    "float32": [Job(32, 4, 18, mlp_config(64, 3), dtype=torch.float32)],
    "wide256": [Job(64, 4, 18, mlp_config(256, 8), against_tcnn=True)],
    "wide512": [Job(64, 4, 17, mlp_config(512, 4), against_tcnn=True)],
    "big-grid": [_BIG_GRID],
}


def jobs_on(name: str, device: Device) -> list[Job]:
    """A CPU runs each in float32, which is its default."""
    jobs = JOBS.get(name, [])
    if device.name != "cpu":
        return jobs
    return list({job.remark: replace(job, dtype=torch.float32) for job in jobs}.values())


def time_job(name: str, job: Job, device: Device, peers: bool) -> Iterator[Result]:
    """A training step is the forward pass, the loss, the backward pass and torch.optim.Adam."""
    on_gpu, compiling_before = device.name != "cpu", compile_seconds()
    if not on_gpu and job.encoding:
        job = replace(job, encoding=job.encoding | {"log2_hashmap_size": 17}, recorded={})
    dtype = job.dtype
    rows = (1 << job.log2_rows) // (1 if on_gpu else _FEWER_ROWS_ON_A_CPU)
    torch.manual_seed(0)
    module = job.module(dtype).to(device.name)
    with torch.no_grad():  # Initial grids are too faint for an error in them to show.
        for view in [view for key, view in module.named_views().items() if "levels" in key]:
            view *= 1e3
    batches = [job.batch(rows).to(device.name) for _ in range(_BATCHES)]
    plain = module.to_torch()
    _check(job, module, plain, batches[0])
    rivals = _rivals(job, plain, dtype, device.name) if peers else {}

    def time_rival(task: str, make: Callable[[], nn.Module]) -> float:
        return _seconds(_caller(job, task, make().to(device.name), batches, dtype), device)

    for task in job.tasks:
        call = _caller(job, task, module, batches, torch.float32)
        notes: Notes = {}
        if on_gpu:
            notes["wall µs"] = round(median_seconds(call, _waiter(device), rounds=3) * 1e6)
        seconds = _seconds(call, device)
        times: dict[str, float] = {}
        for key, make in rivals.items():
            times |= time_peer(key, partial(time_rival, task, make), notes)
        yield Result(
            name,
            task,
            ", ".join(filter(None, [f"{count_text(rows)} rows", _name(dtype), job.remark])),
            seconds,
            compile_seconds=compile_seconds() - compiling_before,
            peers=times,
            recorded=job.recorded if "H100" in device.description else {},
            notes=notes,
        )
        compiling_before = compile_seconds()


def _rivals(job: Job, plain: Any, dtype: torch.dtype, device: str) -> dict[str, Callable[[], Any]]:
    """How to make each. A grid in plain PyTorch is no serious one, so `torch.nn` gets another's."""
    with_tcnn, encoding = job.against_tcnn and has_tinycudann(device), job.encoding
    rivals: dict[str, Callable[[], Any]] = {}
    if encoding is None:
        rivals["torch.nn"] = partial(deepcopy, plain)
        if with_tcnn:  # Its fully fused MLP stops at 128 neurons.
            layers = (job.network or {}) | {"otype": "CutlassMLP"}
            rivals["tiny-cuda-nn"] = lambda: tinycudann().Network(job.inputs, job.outputs, layers)
        return rivals
    if job.network is not None:
        rivals["Smalt"] = partial(tcnn.Encoding, job.inputs, encoding, dtype=dtype)
    if with_tcnn:
        rivals["tiny-cuda-nn"] = lambda: tinycudann().Encoding(job.inputs, encoding)
    if job.network is None:
        return rivals

    def with_mlp(grid: Callable[[], nn.Module]) -> nn.Module:
        return nn.Sequential(grid(), deepcopy(plain.network))

    return {f"{key}'s grid and torch.nn": partial(with_mlp, grid) for key, grid in rivals.items()}


def _check(job: Job, module: Module, plain: nn.Module, x: Tensor) -> None:
    """The whole batch's last outputs, then the loss and the gradient of those rows."""
    tolerance, few = _TOLERANCE[module.dtype], x[-_CHECKED_ROWS:]
    with torch.no_grad():
        require_close("output", module(x)[-_CHECKED_ROWS:], plain(few), tolerance)
    if "train" not in job.tasks:
        return
    losses = [job.loss(each, few) for each in (module, plain)]
    require_close("loss", losses[0], losses[1], tolerance)
    torch.autograd.backward(losses)
    # `to_torch` is linear, so it also gives the gradient in the copy's shapes.
    values, module.params.data = module.params.data, torch.as_tensor(module.params.grad)
    gradients, module.params.data = module.to_torch().named_parameters(), values
    for (key, actual), expected in zip(gradients, plain.parameters(), strict=True):
        if not key.endswith("bias"):  # It stands for many columns of padding.
            require_close(f"gradient for {key}", actual, expected.grad, tolerance)


def _caller(
    job: Job, task: str, model: nn.Module, batches: list[Tensor], autocast: torch.dtype
) -> Callable[[int], None]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-5) if task == "train" else None

    def call(index: int) -> None:
        x = batches[index % _BATCHES]
        with (
            torch.autocast(x.device.type, autocast, enabled=autocast != torch.float32),
            torch.set_grad_enabled(optimizer is not None),
        ):
            result = model(x) if optimizer is None else job.loss(model, x)
        if optimizer is not None:
            optimizer.zero_grad()
            torch.autograd.backward(result)
            optimizer.step()

    return call


def time_ensemble(device: Device, peers: bool) -> Result:
    """Wall time for a forward and a backward pass of 64 small networks, under `vmap`."""
    on_gpu, compiling_before = device.name != "cpu", compile_seconds()
    members, rows, dtype = 64, 1024, torch.float16 if on_gpu else torch.float32
    torch.manual_seed(0)
    networks = [
        tcnn.Network(16, 16, mlp_config(32, 2), seed, dtype=dtype, output_dtype=torch.float32)
        for seed in range(members)
    ]
    params = torch.stack([each.params.detach() for each in networks]).to(device.name)
    views = [networks[0].named_views(each).values() for each in params]
    weights = [torch.stack(layer).requires_grad_() for layer in zip(*views, strict=True)]
    x = torch.rand(members, rows, 16, device=device.name)
    member = partial(func.functional_call, networks[0])
    stacked = {"params": params.requires_grad_()}

    def ours(_: int) -> Any:
        return torch.autograd.grad(nn.functional.mse_loss(func.vmap(member)(stacked, x), x), params)

    def by_bmm(_: int, autocast: bool = on_gpu) -> Any:
        with torch.autocast(x.device.type, torch.float16, enabled=autocast):
            y = x
            for index, weight in enumerate(weights):
                y = torch.bmm(y.relu() if index else y, weight.mT)
        return torch.autograd.grad(nn.functional.mse_loss(y.float(), x), weights)

    expected = torch.cat([each.flatten(1) for each in by_bmm(0, autocast=False)], 1)
    require_close("gradient", ours(0)[0], expected, _TOLERANCE[dtype])
    return Result(
        "ensemble",
        "train",
        f"{members} networks, {rows} rows each, {_name(dtype)}",
        median_seconds(ours, _waiter(device)),
        compile_seconds=compile_seconds() - compiling_before,
        peers={"torch.bmm": median_seconds(by_bmm, _waiter(device))} if peers else {},
    )


def _seconds(call: Callable[[int], None], device: Device) -> float:
    """Of one call. On a GPU, the sum of its kernels' times, in which the host has no part."""
    call(0)
    if device.name == "cpu":
        return median_within(partial(seconds_of, partial(call, 1)), patience=1)
    _waiter(device)()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for index in range(2 * _BATCHES):
            call(index)
        _waiter(device)()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    microseconds: float = sum(event.time_range.elapsed_us() for event in kernels)
    return microseconds * 1e-6 / (2 * _BATCHES)


def _waiter(device: Device) -> Callable[[], object]:
    return lambda: None if device.name == "cpu" else torch.cuda.synchronize(device.name)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

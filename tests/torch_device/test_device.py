"""Storage, streams, indices, autocast and errors, and inputs that other devices got wrong."""

import copy
import gc
import io
import pickle
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import smalt.torch
from smalt import _torch_shim
from support import assert_matches, is_emulated, run_python, values


@pytest.mark.quick
def test_tensors_come_and_go(device):
    with torch.smalt.device(device):
        x = torch.arange(3.0).smalt()
    assert x.is_smalt
    assert repr(x) == f"tensor([0., 1., 2.], device='{device}')"
    assert x.new([4, 5]).tolist() == [4, 5]
    assert x.new(2, 3).device == x.new().device == x.device
    assert copy.deepcopy(x).tolist() == pickle.loads(pickle.dumps(x)).tolist() == [0, 1, 2]
    for other in range(torch.smalt.device_count()):
        assert x.to(f"smalt:{other}", torch.int32).tolist() == [0, 1, 2]
    assert x.resize_(1000)[:3].tolist() == [0, 1, 2]
    assert x.untyped_storage().resize_(8).tolist() == [0] * 6 + [128, 63]


def test_moving_a_module_keeps_its_parameters(device):
    layer = torch.nn.Linear(2, 2)
    layer.tied = weight = layer.weight
    assert layer.to(device).weight is layer.tied is weight
    assert weight.device == torch.device(device)
    assert layer.cpu().tied is weight


@pytest.mark.float64
def test_complex_tensors_are_stored_and_copied(device):
    z = torch.randn(3, 4, dtype=torch.complex128)
    assert torch.equal(z.to(device).conj().T.cpu(), z.conj().T)
    assert torch.equal(z.conj().to(device, torch.complex64).imag.cpu(), -z.imag.float())
    assert torch.full([2], 1 - 2j, dtype=torch.complex128, device=device).tolist() == [1 - 2j] * 2


@pytest.mark.quick
def test_a_state_dict_keeps_shared_and_offset_storage(device):
    whole = torch.arange(12.0, device=device)
    torch.save({"whole": whole, "part": whole[3:9].view(2, 3).T}, file := io.BytesIO())
    for place in (None, "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), place)
        assert loaded["part"].device == torch.device(place or device)
        loaded["whole"].neg_()
        assert loaded["part"].tolist() == [[-3, -6], [-4, -7], [-5, -8]]


def test_in_place_operators_with_some_operands_transposed(device):
    x, y, z = torch.rand(3, 5, 5) + 1
    assert_matches(lambda x, y, z: x.T.addcdiv_(y, z.T, value=2).lerp_(y.T, z), device, x, y, z)


def test_a_convolution_whose_weight_is_a_slice(device):
    assert_matches(
        lambda x, w: F.conv2d(x, w[1:4, 1::2, 1:]), device, values(2, 2, 6, 6), values(5, 4, 3, 3)
    )


def test_strided_and_offset_copies(device):
    host, ours = torch.zeros(12), torch.zeros(12, device=device)
    ours[1::2] = torch.arange(12.0)[::2]
    host[::2] = ours[1::2]
    assert host.tolist() == [0, 0, 2, 0, 4, 0, 6, 0, 8, 0, 10, 0]
    ours[9:].copy_(torch.tensor([7, 8, 9]))
    assert ours[7:].cpu().tolist() == [6, 0, 7, 8, 9]
    flags = torch.arange(40) % 3 == 0
    assert_matches(lambda x: (~x[1:], x[3:].sum(), x[5:].clone()), device, flags)


@pytest.mark.huge
def test_a_strided_copy_past_32_bits(device):
    if is_emulated(device):
        pytest.skip("the emulator would take hours")
    x = torch.zeros(2**32 + 2**20, 2, dtype=torch.uint8, device=device)
    x[:, 1] = 3
    x[-5, 1] = 9
    column = x[:, 1].contiguous()
    assert column[-6:].tolist() == [3, 9, 3, 3, 3, 3]
    assert column.sum().item() == 3 * len(x) + 6


@pytest.mark.float64
def test_promotion_and_empty_cases(device):
    assert_matches(torch.mul, device, torch.tensor(1.5), torch.tensor(3))
    assert_matches(lambda x: x * 2.5, device, torch.arange(4, dtype=torch.int32))
    assert_matches(torch.eq, device, torch.tensor([0.1]), torch.tensor(0.1, dtype=torch.float64))
    assert_matches(lambda x, i: x.scatter(0, i, 1.0), device, torch.ones(3), torch.empty(0).long())
    assert_matches(lambda x: (x.sum(0), x.mean(0), x.prod(0), x.T @ x), device, values(0, 3))


def test_results_go_to_out_arguments(device):
    def work(x, *outs):
        torch.eye(3, out=outs[0])
        torch.logspace(0, 2, 5, out=outs[1])
        torch.add(x, 1, out=outs[2])
        torch.sum(x, 0, out=outs[3])
        torch.mode(x, out=outs[4:])

    outs = [torch.empty(0, dtype=dtype) for dtype in [torch.float32] * 5 + [torch.int64]]
    assert_matches(work, device, torch.randn(2, 3), *outs)


@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_keeps_its_running_statistics(tracks, device):
    def work(x):
        layer = torch.nn.BatchNorm2d(3, track_running_stats=tracks).to(x.device)
        return layer(x), layer.eval()(x), dict(layer.named_buffers())

    assert_matches(work, device, values(4, 3, 2, 5))


BAD_CALLS = {
    "item of empty": lambda x: x[:0].item(),
    "shapes": lambda x: x + x.T,
    "in place shape": lambda x: x[0].add_(x),
    "in place dtype": lambda x: x.long().mul_(0.5),
    "overlap": lambda x: x[0, 0].expand(3).add_(1),
    "product shapes": lambda x: x @ x,
    "product dtypes": lambda x: x @ x.T.half(),
    "dimension": lambda x: x.sum(2),
    "empty maximum": lambda x: x[:0].max(),
    "index": lambda x: x[x.new_tensor([0, 2]).long()],
    "index put": lambda x: x.index_put_([x.new_tensor([-3]).long()], x[0].clone()),
    "float index": lambda x: x[x[0]],
    "mask": lambda x: x[x[0] > 0],
    "gather": lambda x: x.gather(1, x.long() + 3),
    "scatter": lambda x: x.scatter(1, x.long() - 9, 1.0),
    "embedding": lambda x: F.embedding(x.long() + 2, x),
    "class": lambda x: F.cross_entropy(x, x.new_tensor([0, 3]).long()),
    "division": lambda x: x.long() // (x.long() - 1),
    "bitwise": lambda x: x & x,
    "cat": lambda x: torch.cat([x, x.T]),
    "convolution": lambda x: F.conv1d(x, x.new_ones(1, 3, 1)),
    "pooling": lambda x: F.max_pool2d(x[None], 4),
    "layer norm": lambda x: F.layer_norm(x, [2]),
    "top": lambda x: x.topk(4),
    "select from nothing": lambda x: x[:, :0].index_select(0, x.new_tensor([5]).long()),
    "select from an empty vector": lambda x: x[0, :0].index_select(0, x.new_tensor([0]).long()),
    "embedding of no width": lambda x: F.embedding(x.long() + 2, x[:, :0]),
    "reduce into nothing": lambda x: x[:, :0].index_reduce(0, x[:, 0].long() * 5, x[:, :0], "amax"),
    "bag index": lambda x: F.embedding_bag(x.long() + 2, x),
    "probability": lambda x: F.binary_cross_entropy(x * 2, x),
    "class weights": lambda x: F.nll_loss(x, x[:, 0].long(), x[:, 0]),
    "blank": lambda x: F.ctc_loss(x[:, None], x[:1, :1].long(), [2], [1], blank=5),
    "singular factor": lambda x: torch.cholesky_inverse(x[:, :2] * 0),
    "resize nothing": lambda x: F.interpolate(x[None, :0], 5),
    "wrapped zero": lambda x: x.byte() // 256,
    "large factor": lambda x: x.char().add(x.char(), alpha=300),
    "large exponent": lambda x: x.byte() ** 256,
    "large half": lambda x: x.half().masked_fill(x > 0, -1e9),
    "out dtype": lambda x: torch.mm(x, x.T, out=x.half()),
    "overflow": lambda x: x.to(torch.int8).fill_(1000),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_what_the_cpu_raises(name, device):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        BAD_CALLS[name](torch.ones(2, 3))
    x = torch.ones(2, 3, device=device)
    with pytest.raises(expected.type):
        BAD_CALLS[name](x).cpu()  # A GPU raises a bad value by the next wait.
    assert x.sum().item() == 6


def test_tensors_on_different_devices_are_refused(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises(RuntimeError, match="no device smalt:60"):
        torch.ones(1, device="smalt:60")


def test_memory_is_counted_cached_and_can_run_out(device):
    gc.collect()
    torch.smalt.synchronize(device)
    torch.smalt.empty_cache()
    before = torch.smalt.memory_allocated(device)
    reserved = torch.smalt.memory_reserved(device)  # More, if a live tensor took a larger block.
    x = torch.empty(1 << 20, dtype=torch.uint8, device=device)
    assert torch.smalt.memory_allocated(device) == before + (1 << 20)
    assert torch.smalt.memory_reserved(device) == reserved + (1 << 20)
    del x
    assert torch.smalt.max_memory_allocated(device) >= before + (1 << 20)
    torch.smalt.empty_cache()
    assert torch.smalt.memory_allocated(device) == before
    assert torch.smalt.memory_reserved(device) == reserved
    with pytest.raises(torch.OutOfMemoryError, match="cannot allocate"):
        torch.empty(1 << 45, device=device)
    assert torch.ones(3, device=device).sum().item() == 3


def test_copies_that_do_not_block_keep_their_pinned_memory(device):
    """The device is busy, so each block is freed and asked for again before its copy has run."""
    size = 100 if is_emulated(device) else 1 << 20
    busy = torch.ones(64, size, device=device)
    copies = []
    for value in range(8):
        busy.exp_().log_()
        copies.append(torch.full([size], value).pin_memory().to(device, non_blocking=True))
    back = torch.stack(copies).to("cpu", non_blocking=True)
    torch.smalt.synchronize(device)
    torch.smalt.empty_cache()
    assert back.is_pinned()
    assert torch.equal(back, torch.arange(8)[:, None].expand(-1, size))


def test_a_data_loader_pins_its_batches(device):
    loader = torch.utils.data.DataLoader(torch.arange(12), batch_size=4, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert sum(batch.to(device, non_blocking=True).sum() for batch in batches).item() == 66


@pytest.mark.quick
def test_streams_and_events(device):
    side, home = torch.smalt.Stream(device), torch.smalt.current_stream(device)
    assert home == torch.smalt.default_stream(device) != side
    start, end = (torch.smalt.Event(device, enable_timing=True) for _ in range(2))
    x = torch.ones(1000).pin_memory()
    assert x[5:].is_pinned()
    assert not x.clone().is_pinned()
    x = x.to(device, non_blocking=True)
    side.wait_stream(home)
    with torch.smalt.stream(side):
        assert torch.smalt.current_stream() == side
        start.record()
        x.record_stream(side)
        y = x.cumsum(0)
        end.record()
    home.wait_event(end)
    assert y[-1].item() == 1000
    torch.smalt.synchronize(device)
    assert end.query()
    assert start.elapsed_time(end) > 0


@pytest.mark.quick
def test_autocast_and_gradient_scaling(device):
    layer, x = torch.nn.Linear(4, 3).to(device), torch.randn(5, 4, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    scaler = torch.amp.GradScaler("smalt", init_scale=2.0**40, backoff_factor=2.0**-35)
    for moves in (False, True):
        before = layer.weight.detach().clone()
        with torch.smalt.device(device), torch.autocast("smalt", torch.float16):
            y = layer(x)
            loss = y.softmax(1).square().sum()
        assert (y.dtype, loss.dtype) == (torch.float16, torch.float32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) != moves
        assert scaler.get_scale() == 2.0**5


@pytest.mark.quick
def test_the_fallback_warns_once_is_counted_and_can_be_forbidden(monkeypatch, recwarn):
    x = torch.randn(4, 4)
    with pytest.raises(NotImplementedError, match=r"linalg_matrix_exp.*SMALT_STRICT"):
        x.smalt().matrix_exp()
    monkeypatch.delenv("SMALT_STRICT")
    with smalt.profile() as report:
        for _ in range(3):
            torch.testing.assert_close(x.smalt().matrix_exp().cpu(), x.matrix_exp())
    assert ["matrix_exp" in str(warning.message) for warning in recwarn] == [True]
    counted = [(k.name, k.launches) for k in report.kernels if k.variant == "fallback"]
    assert counted == [("aten::linalg_matrix_exp", 3)]
    z = torch.complex(x, x.T)
    torch.testing.assert_close((z.smalt().tril_() * 2).cpu(), z.tril() * 2)


@pytest.mark.quick
def test_what_pytorch_asks_of_a_device_module(device):
    module, index = torch.get_device_module(device), torch.device(device).index
    module.synchronize(device=device)
    assert module.current_stream(device=index).device == torch.device(device)
    assert not module.is_current_stream_capturing()
    assert torch.equal(module.default_generators[index].get_state(), module.get_rng_state(device))
    x = torch.empty(3 << 20, dtype=torch.uint8, device=device)
    free, total = module.mem_get_info(device)
    assert 0 < free <= total == module.get_device_properties(device).memory_bytes
    assert module.max_memory_reserved(device) >= module.memory_allocated(device=device) >= len(x)
    assert f"{module.memory_allocated(device) >> 20} MiB allocated" in module.memory_summary(device)
    dtypes = torch.accelerator.get_device_capability(index)["supported_dtypes"]
    assert torch.bfloat16 in dtypes
    assert (torch.float64 in dtypes) == module.get_device_properties(device).has_float64


@pytest.mark.parametrize("selected", ["cpu", "emu"])
def test_indices_name_only_the_selected_back_end(selected):
    script = """if True:
        import smalt.torch, torch
        count = torch.accelerator.device_count()
        print(*(torch.smalt.get_device_properties(index).name for index in range(count)))"""
    assert run_python("-c", script, SMALT_DEVICE=selected).stdout == f"{selected}\n"


def test_the_selected_gpu_comes_first_and_then_its_peers(monkeypatch):
    kinds = {"cpu": "cpu", "cuda:0": "gpu", "sycl:0": "gpu", "sycl:1": "cpu", "sycl:2": "gpu"}
    found = [SimpleNamespace(name=name, kind=kind) for name, kind in kinds.items()]
    monkeypatch.setattr(_torch_shim, "devices", lambda: found)
    monkeypatch.setattr(_torch_shim, "resolve_device", lambda _: found[-1])
    assert [device.name for device in _torch_shim.choose_devices()] == ["sycl:2", "sycl:0"]


def test_an_operator_that_pytorch_has_dropped_is_no_error():
    script = """if True:
        import torch
        find = type(torch.ops.aten).__getattr__
        def without(space, name):
            if name in ("cholesky", "softshrink"):
                raise AttributeError(name)
            return find(space, name)
        import torch._decomp
        type(torch.ops.aten).__getattr__ = without
        for name in ("cholesky", "softshrink"):
            vars(torch.ops.aten).pop(name, None)
        import smalt.torch
        print(torch.linalg.cholesky(torch.tensor([[4.0]]).smalt()).item())"""
    assert run_python("-c", script, SMALT_STRICT="1").stdout == "2.0\n"


def test_the_cache_key_covers_every_header_that_the_compiler_reads():
    flags = [flag for flag in _torch_shim.compile_flags() if not flag.startswith("-isystem")]
    command = [*_torch_shim._compiler(), *flags, "-MM", "-MG"]
    sources = sorted(_torch_shim.SOURCES.glob("*.cpp"))
    listing = subprocess.run([*command, *sources], capture_output=True, text=True, check=True)
    read = {Path(word).resolve() for word in listing.stdout.split() if word.endswith("pp")}
    assert len(read) > len(sources) + 10
    assert read <= {path.resolve() for path in _torch_shim._files_read()}


def test_a_process_exits_cleanly_straight_after_a_backward_pass():
    script = (
        "import smalt.torch, torch; torch.ones(9).smalt().requires_grad_().exp().sum().backward()"
    )
    assert "building" not in run_python("-c", script).stderr


def test_importing_after_a_backward_pass_warns_and_works():
    script = """if True:
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A GPU's thread in autograd would serve us too.
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import smalt.torch
        x = torch.ones(1).to(f"smalt:{torch.smalt.device_count() - 1}").requires_grad_()
        (3 * x).backward()
        print(x.grad.item())"""
    result = run_python("-c", script)
    assert result.stdout == "3.0\n"
    assert "import smalt.torch first" in result.stderr


def test_only_importing_it_registers_the_device_and_the_cache_needs_no_compiler():
    script = """if True:
        import smalt.cli, smalt.tcnn, torch
        assert smalt.cli.main(["build-torch"]) == 0
        print(torch._C._get_privateuse1_backend_name())"""
    assert run_python("-c", script, CXX="absent").stdout.endswith("privateuseone\n")


def test_a_missing_compiler_is_named(tmp_path):
    script = "import smalt.cli; assert smalt.cli.main(['build-torch']) == 1"
    result = run_python("-c", script, CXX="absent", SMALT_CACHE_DIR=str(tmp_path))
    assert "'absent' was not found; install g++" in result.stderr

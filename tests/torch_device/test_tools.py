"""torch.profiler, torch.accelerator, the 8-bit floats, and checking operators against the CPU."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity

import smalt.torch
from support import is_emulated, run_python

pytestmark = pytest.mark.quick
FLOAT8 = [value for name, value in vars(torch).items() if name.startswith("float8_")]


def test_the_profiler_gives_each_operator_its_kernels_and_memory(device, tmp_path, request):
    if device != "smalt:0":
        # The first device decides who traces, since a program's are all of one back end.
        name = request.node.callspec.id
        case = f"{__file__}::{request.node.name}"
        run_python("-m", "pytest", case, f"--device={name}", SMALT_DEVICE=name)
        return
    x = torch.randn(16, 16, device=device, requires_grad=True)
    (x @ x).sum().backward()
    torch.smalt.synchronize(device)  # Work that waits for a compile is launched by a later call.
    activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        with torch.profiler.record_function("step"):
            y = x @ x
        y.sum().backward()
    events = profile.events()
    products = [event for event in events if event.name == "aten::mm" != event.cpu_parent.name]
    assert [event.device_time_total > 0 for event in products] == [True] * 3
    step = next(event for event in events if event.name == "step" and event.cpu_children)
    assert step.device_time_total == pytest.approx(products[0].device_time_total)
    assert step.device_memory_usage == y.nbytes
    assert not any(event.device_time_total for event in events if event.name == "aten::t")
    assert "Self SMALT" in profile.key_averages().table()
    profile.export_chrome_trace(str(file := tmp_path / "trace.json"))
    trace = json.loads(file.read_text())["traceEvents"]
    kernels = [event["ts"] for event in trace if event.get("cat") == "kernel"]
    began = min(event["ts"] for event in trace if event.get("name") == "aten::mm")
    assert len(kernels) >= 4
    assert began - 1e3 < min(kernels) < began + 1e6


def test_a_profile_of_the_cpu_alone_has_no_kernels(device):
    with torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        torch.ones(4, device=device).exp()
    assert {event.device_type for event in profile.events()} == {torch.autograd.DeviceType.CPU}


def test_memory_statistics_count_tensors(device):
    torch.accelerator.reset_accumulated_memory_stats(device)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_stats(device)
    kept = [torch.empty(size, dtype=torch.uint8, device=device) for size in (100, 1000)]
    kept.pop()
    after = torch.accelerator.memory_stats(device)
    for name, changes in {
        "allocation": [1, 2, 2, 1],
        "requested_bytes": [100, 1100, 1100, 1000],
    }.items():
        keys = [f"{name}.all.{each}" for each in ("current", "peak", "allocated", "freed")]
        assert [after[key] - before[key] for key in keys] == changes


def test_torch_accelerator_answers_before_any_tensor_is_made():
    script = """if True:
        import smalt.torch, sys, torch
        accelerator = torch.accelerator
        free, total = accelerator.get_memory_info()
        assert 0 < free <= total and accelerator.current_accelerator(True).type == "smalt"
        assert accelerator.memory_allocated() == accelerator.max_memory_reserved() == 0
        accelerator.reset_peak_memory_stats(), accelerator.empty_cache(), accelerator.synchronize()
        if torch.__version__ >= "2.16":
            accelerator.empty_host_cache()
            assert accelerator.random.get_rng_state().equal(torch.smalt.get_rng_state())
            assert not accelerator.current_stream().is_capturing()
        assert not {"accelerate", "safetensors", "torchvision"} & set(sys.modules)"""
    run_python("-c", script)


def test_a_backward_pass_on_pytorchs_own_cuda_is_explained():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU of its own")
    with pytest.raises(RuntimeError, match="cannot run backward passes on its own cuda"):
        torch.ones(2, device="cuda", requires_grad=True).exp().sum().backward()


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_converts_as_on_the_cpu(dtype, device):
    """Every value, the ties between them, and the float32 on either side of each."""
    every = torch.arange(256).byte().view(dtype)
    exact = every.float().sort().values
    marks = torch.cat(
        [exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([1e30, -torch.inf, 1e-42])]
    )
    x = torch.stack([marks, marks.nextafter(marks * 2), marks.nextafter(marks * 0)])
    if is_emulated(device):
        x = x[:, ::16]
    for source in (x.T, x.bfloat16(), x[0, 5], x[:0], torch.arange(-3, 20), every):
        expected = source.to(dtype).float()
        for found in (source.to(device).to(dtype), source.to(device, dtype)):
            back = [found.float().cpu(), found.to("cpu", torch.float32)]
            torch.testing.assert_close(back, [expected] * 2, rtol=0, atol=0, equal_nan=True)
    other = every.to(device).to(torch.float8_e5m2).half().cpu()
    torch.testing.assert_close(other, every.to(torch.float8_e5m2).half(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_program_passes_verification(dtype, device):
    """The convolution's bias has a gradient that is all rounding, and `topk` meets ties."""
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), torch.nn.ReLU()
    with smalt.settings.override(verify=True):
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        with torch.autocast("smalt", torch.bfloat16, enabled=dtype != torch.float32):
            y = model(torch.randn(2, 2, 5, 5, device=device))
            y = F.scaled_dot_product_attention(y, y, y).flatten(1).round(decimals=1) + y.flatten(1)
            loss = F.cross_entropy(y.topk(30).values, torch.arange(2, device=device))
        loss.backward()
        optimizer.step()
    assert loss.isfinite()


def test_verification_names_the_first_wrong_operator():
    script = """if True:
        import threading, warnings, smalt, smalt.torch, torch
        warnings.simplefilter("ignore")
        def wrong(gradient, y, *, grad_input):
            return grad_input.copy_(gradient * (1 - y * y) * torch.tensor([1, 1, 1.01]).smalt())
        def clobbering(x, *, out):
            return out.copy_(x.div_(x.abs()))
        library = torch.library.Library("aten", "IMPL")
        library.impl("tanh_backward", lambda g, y: wrong(g, y, grad_input=y.clone()), "PrivateUse1")
        library.impl("sign", lambda x: clobbering(x, out=x.clone()), "PrivateUse1")
        def attempt(work):
            try:
                work(torch.full([3], 0.5).smalt().requires_grad_())
                print("unnoticed")
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        attempt(lambda x: x.tanh().exp().sum().backward())
        smalt.settings.verify = True
        attempt(lambda x: x.tanh().exp().sum().backward())
        (thread := threading.Thread(target=attempt, args=[torch.sign])).start(), thread.join()
        smalt.settings.verify = False
        attempt(torch.sign)"""
    before, gradient, argument, after = run_python("-c", script).stdout.splitlines()
    assert before == after == "unnoticed"
    assert gradient.startswith(
        "aten::tanh_backward differs from PyTorch's CPU: result 0 is wrong in 1 of 3 places; "
        "element 2 is 1.26"
    )
    assert gradient.endswith("Its arguments were grad_output=Float[3], output=Float[3]")
    assert argument.startswith("aten::sign differs from PyTorch's CPU: argument self is wrong")

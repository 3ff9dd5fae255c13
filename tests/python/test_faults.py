"""What happens when memory runs out, a process is killed, or input is past the limits."""

import json
import os
import re
import signal
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import smalt
import smalt.tcnn as tcnn
from kmeans.support import blobs, run_python, sized
from networks.support import config, grid, mlp, uniform
from smalt import _core
from smalt._bench import scale
from smalt.cli._images import read_image
from smalt.sklearn import KMeans

SMALL = config(mlp(16, 1), grid(2))


def work(seed, device="cpu"):
    """A result from each of the two engines, which repeats to the bit."""
    rows = sized(device, 5000, 20)
    model = smalt.Model(2, 1, SMALL, device, seed=seed, deterministic=True)
    model.train_step(uniform(rows, 2), uniform(rows, 1))
    with smalt.use_device(device):
        clusters = KMeans(4, max_iter=3, random_state=seed).fit(blobs(rows, 3))
    return model.params.tobytes() + clusters.cluster_centers_.tobytes()


def test_smaller_work_succeeds_after_the_device_is_full(device):
    found, expected = _core.find_device(device), work(0, device)
    before = _core.memory_stats(found).in_use
    # Each allocation is within the limits, and untouched. Together they are twice the memory.
    third = [found.memory_bytes // 3]
    with pytest.raises(MemoryError, match=f"{device} cannot allocate"):
        [_core.Array.empty(found, third, "uint8") for _ in range(6)]
    assert _core.memory_stats(found).in_use == before
    assert work(0, device) == expected


def test_a_batch_beyond_the_device_leaves_the_model_as_it_was(device):
    if device == "cpu":
        pytest.skip("the CPU reads a batch where it lies")
    model = smalt.Model(2, 1, SMALL, device)
    before, rows = model.params, _core.find_device(device).memory_bytes
    with pytest.raises(MemoryError, match="smaller batch"):
        model.train_step(*(np.broadcast_to(np.float32(0), (rows, width)) for width in (2, 1)))
    assert np.array_equal(model.params, before)
    assert np.isfinite(float(model.train_step(uniform(5, 2), uniform(5, 1))))


def test_the_host_does_not_promise_memory_that_is_in_use():
    fields = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    if int(fields["SwapFree"]):
        pytest.skip("swap would make room")
    nearly_all = (int(fields["MemTotal"]) << 10) - (8 << 20)
    with pytest.raises(MemoryError, match="cpu cannot allocate"):
        _core.Array.empty(_core.find_device("cpu"), [nearly_all], "uint8")


HOST_RUNS_OUT = """
import resource, numpy as np, smalt
from smalt.sklearn import KMeans
x = np.random.default_rng(0).random((2_000_000, 2), np.float32)
table = {"encoding": {"otype": "HashGrid", "log2_hashmap_size": 16}, "network": {"n_neurons": 16}}
def work(rows, config):
    model = smalt.Model(2, 2, config)
    model.train_step(x[:rows], x[:rows])
    smalt.Model.load((model.save("model"), "model")[1])
    clusters = KMeans(3, max_iter=2, random_state=0).fit(x[:rows])
    return model.params.tobytes(), clusters.inertia_
expected = work(20_000, {"network": {"n_neurons": 16}})
unlimited, failures = resource.getrlimit(resource.RLIMIT_AS), 0
for megabytes in range(1, 120, 7):
    smalt._core.release_cached_memory(smalt.devices()[0])
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), unlimited[1]))
    try:
        work(20_000, table) if megabytes % 2 else KMeans(3, max_iter=2).fit(x)
    except MemoryError:
        failures += 1
    resource.setrlimit(resource.RLIMIT_AS, unlimited)
    assert smalt._core.memory_stats(smalt.devices()[0]).in_use == 0
    assert work(20_000, {"network": {"n_neurons": 16}}) == expected
print(failures)
"""


def test_the_host_runs_out_at_many_points(tmp_path):
    # Otherwise malloc would serve everything from address space that it already has.
    tunables = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    assert int(run_python("-c", HOST_RUNS_OUT, cwd=tmp_path, SMALT_DEVICE="cpu", **tunables)) >= 5


def test_threads_each_get_their_own_answer(device):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(8), [device] * 8))
    assert found == [work(seed, device) for seed in range(8)]


def test_threads_that_share_a_model_lose_no_step(device):
    model, twin = (smalt.Model(2, 1, SMALL, device, deterministic=True) for _ in range(2))
    x, y = uniform(20, 2), uniform(20, 1)
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda _: float(model.train_step(x, y)), range(24)))
    assert sorted(losses) == sorted(float(twin.train_step(x, y)) for _ in losses)
    assert np.array_equal(model.params, twin.params)


WORKERS = """
import sys, threading, joblib, multiprocessing, torch
from test_faults import Results, work
method, expected = sys.argv[1], [work(seed) for seed in range(4)]
def keep_busy():  # So that a fork finds the pool and the allocator in use.
    while method == "fork" and not done.is_set():
        work(9)
done = threading.Event()
busy = threading.Thread(target=keep_busy)
busy.start()
try:
    backend = "loky" if method == "spawn" else multiprocessing.get_context(method)
    assert joblib.Parallel(2, backend=backend)(map(joblib.delayed(work), range(4))) == expected
    loader = torch.utils.data.DataLoader(
        Results(), None, num_workers=2, multiprocessing_context=method
    )
    for (result, features), seed in zip(loader, range(4), strict=True):
        assert result == expected[seed] and torch.equal(features, Results()[seed][1])
finally:
    done.set()
    busy.join()
"""


class Results(torch.utils.data.Dataset):
    """Its module is made in the parent, and is inherited or pickled."""

    def __init__(self):
        self.encoding = tcnn.Encoding(2, grid(2))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return work(index), self.encoding(torch.from_numpy(uniform(9, 2, seed=index))).detach()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_joblib_and_dataloader_workers(method):
    run_python("-c", WORKERS, method, cwd=Path(__file__).parent, SMALT_DEVICE="cpu")


# Passing the limit on a file's size either kills a process in the middle of a write, or fails the
# write as a full disk does.
CUT_SHORT = """
import resource, signal, sys, numpy as np, smalt
from pathlib import Path
from smalt._bench import scale
from smalt.cli._images import write_image
path, model = Path(sys.argv[1]), smalt.Model(2, 3, {}, "cpu")
picture = np.random.default_rng(0).random((64, 64, 3), np.float32)
write_image(path.with_name("first.png"), picture, False)  # Pillow imports its formats.
path.with_name("first.png").unlink()
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
write_image(path, picture, False) if path.suffix == ".png" else model.save(path)
"""


@pytest.mark.parametrize("name", ["model.safetensors", "picture.png"])
@pytest.mark.parametrize(("action", "status"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 1)])
def test_a_save_that_is_cut_short_leaves_the_previous_file(name, action, status, tmp_path):
    (tmp_path / name).write_bytes(b"previous")
    command = [sys.executable, "-c", CUT_SHORT, tmp_path / name, action]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    assert ("OSError" in done.stderr) == (status == 1)
    assert (tmp_path / name).read_bytes() == b"previous"


def test_a_save_keeps_permissions_and_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = smalt.Model(2, 1, SMALL, "cpu")
    model.save("model")
    Path("model").chmod(0o640)
    Path("link").symlink_to("model")
    model.params *= 2
    model.save("link")
    assert Path("model").stat().st_mode & 0o777 == 0o640
    assert np.array_equal(smalt.Model.load("model", "cpu").params, model.params)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "model"]


WIDE = {"otype": "OneBlob", "n_bins": 4096, "dims_to_encode_begin": 0, "n_dims_to_encode": 2}


def nested_optimizer(depth):
    return {"otype": "EMA", "nested": nested_optimizer(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"note": "x" * 2**20}, "bytes; the limit is 1048576"),
        ({"note": json.loads("[" * 65 + "]" * 65)}, "nested more than 64 deep"),
        ({"network": {"n_hidden_layers": 257}}, "from 0 to 256"),
        ({"network": {"n_neurons": 16_385}}, "from 1 to 16384"),
        ({"network": mlp(16_384, 256)}, "parameters; the limit is 8589934592"),
        ({"encoding": grid(129)}, "from 1 to 128"),
        ({"encoding": {"otype": "Composite", "nested": [WIDE] * 9}}, "pass 65536 features"),
        ({"optimizer": {"otype": "Average", "n_samples": 1025, "nested": {}}}, "to 1024"),
        ({"network": mlp(4096, 4), "optimizer": nested_optimizer(7)}, "at most 6 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_past_a_limit_is_refused_before_allocating(settings, message):
    cpu = _core.find_device("cpu")
    _core.reset_peak_memory(cpu)
    before = _core.memory_stats(cpu).in_use
    with pytest.raises(ValueError, match=message):
        smalt.Model(2, 1, settings, "cpu")
    assert _core.memory_stats(cpu).peak_in_use == before


def test_a_model_beyond_the_device_is_refused_before_allocating(device):
    found, history = _core.find_device(device), {"otype": "Average", "n_samples": 1024}
    _core.reset_peak_memory(found)
    before = _core.memory_stats(found).in_use
    with pytest.raises(MemoryError, match="Use a smaller model"):
        smalt.Model(2, 1, config(mlp(16_384, 30), optimizer=history), device)
    assert _core.memory_stats(found).peak_in_use == before


def safetensors_header(metadata):
    text = json.dumps({"__metadata__": metadata}).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"GIF89a", "is not a safetensors file"),
        (struct.pack("<Q", 2**22 + 1) + b"{", "header of 4194305 bytes; the limit is 4194304"),
        (safetensors_header({"format": "pt"}), "but not a Smalt model"),
    ],
    ids=["another format", "a long header", "another model"],
)
def test_the_wrong_file_is_refused_unread(start, message, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.write(start)
        file.truncate(1 << 40)  # A hole, which takes no disk.
    with pytest.raises(ValueError, match=message):
        smalt.Model.load(tmp_path / "huge")
    with pytest.raises(ValueError, match="the limit is 1048576"):
        smalt.Model(2, 1, tmp_path / "huge")
    (tmp_path / "huge").unlink()


def test_a_small_file_cannot_claim_a_large_model(tmp_path):
    sizes = {"n_input_dims": "2", "n_output_dims": "1", "config": json.dumps(config(mlp(8192, 99)))}
    kind = {"format": "smalt.Model", "format_version": "1", "precision": "float32"}
    (tmp_path / "model").write_bytes(safetensors_header(sizes | kind | {"deterministic": "0"}))
    with pytest.raises(ValueError, match=r"its config needs \d+ bytes"):
        smalt.Model.load(tmp_path / "model", "cpu")


@pytest.mark.parametrize("side", [11_586, 100_000])
def test_a_picture_past_the_limit_is_refused_undecoded(side, tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "big.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(ValueError, match="more than 134217728 pixels; scale it down"):
        read_image(tmp_path / "big.png")


MARKER = "marker_5f3a"


def with_text(value):
    """Copies of a config, each with one value replaced by text that looks like code."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: changed} for changed in with_text(item))
    else:
        yield f"{value}>; {MARKER}<"


def test_config_text_is_refused_wherever_it_is_read():
    resolved = smalt.Model(2, 1, SMALL, "cpu").config
    changed = list(with_text(resolved))
    assert len(changed) > 25
    for settings in changed:
        with pytest.raises(ValueError, match=r"^\S+ is \""):
            smalt.Model(2, 1, settings, "cpu")


UNREAD_TEXT = f"""
import numpy as np, smalt
parts = {{"encoding": {{"otype": "Hash Grid"}}, "network": {{"activation": "re_lu"}}, "loss": {{}}}}
parts["encoding"] |= {{"n_levels": 2, "log2_hashmap_size": 4}}
parts["network"] |= {{"n_neurons": 16, "n_hidden_layers": 1}}
stray = {{"{MARKER}": "{MARKER}"}}
model = smalt.Model(2, 1, {{name: part | stray for name, part in parts.items()}})
model.train_step(np.ones((3, 2), "f"), np.ones((3, 1), "f"))
print(model.config)
"""


def test_no_config_text_reaches_a_kernel(device, tmp_path):
    """Each entry of the cache holds its kernel's whole source."""
    cache = tmp_path / "cache"
    kept = run_python("-c", UNREAD_TEXT, SMALT_DEVICE=device, SMALT_CACHE_DIR=str(cache)).encode()
    entries = list(cache.glob("*"))
    assert entries or not device.startswith("cuda")
    kept += b"".join(entry.read_bytes() for entry in entries)
    assert b"'ReLU'" in kept
    assert not any(text.encode() in kept for text in (MARKER, "re_lu", "Hash Grid"))


CUSTOM_KERNEL = """
import sys, numpy as np, smalt
a = np.ones(4, np.float32)
smalt.load_kernel(sys.argv[1])(a, a, a)
print(*a, len(smalt.devices()))
"""


@pytest.mark.parametrize("home", ["absolute", "relative"])
def test_the_cache_is_private_and_the_working_directory_supplies_nothing(home, tmp_path):
    here, kernel = tmp_path / "here", Path(smalt.__file__).with_name("_bench") / "add.hpp"
    (here / "smalt").mkdir(parents=True)
    for name in ("c++", "g++", "smalt/kernel.hpp", "smalt_backend_cpu.so", "smalt_backend_x.so"):
        (here / name).write_text("#error this is not to be used")
        (here / name).chmod(0o755)
    planted = set(here.rglob("*"))
    (tmp_path / "script.py").write_text(CUSTOM_KERNEL)
    printed = run_python(
        tmp_path / "script.py",
        kernel,
        cwd=here,
        PATH=f".::{os.environ['PATH']}",
        HOME=str(tmp_path) if home == "absolute" else ".",
        XDG_CACHE_HOME=".",
        CUDA_CACHE_PATH=str(tmp_path / "driver"),  # NVIDIA's driver would make ./.nv.
        SMALT_CACHE_DIR="",
        SMALT_DEVICE="cpu",
    )
    assert printed == f"2.0 2.0 2.0 2.0 {len(smalt.devices())}\n"
    assert set(here.rglob("*")) == planted
    if home == "absolute":
        assert (tmp_path / ".cache/smalt").stat().st_mode & 0o777 == 0o700


def test_the_leak_benchmark_passes_and_can_fail(monkeypatch):
    cpu = _core.find_device("cpu")
    assert next(scale.leaks(cpu, False, 500)).notes["more device bytes"] == 0
    kept = []
    monkeypatch.setattr(scale, "Model", lambda *given: kept.append(smalt.Model(*given)) or kept[-1])
    with pytest.raises(RuntimeError, match="cycles leaked"):
        next(scale.leaks(cpu, False, 10))

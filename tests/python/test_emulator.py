"""The emulator finds each kind of bug and says where it is. tests/cpp has those of buffers."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import smalt

# Kernels here share one signature, whether or not they write.
pytestmark = pytest.mark.filterwarnings("ignore:.* wrote nothing to")

BUGS = Path(__file__).resolve().with_name("kernels") / "bugs.hpp"
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def line(mark):
    (number,) = [
        n for n, text in enumerate(BUGS.read_text().splitlines(), 1) if text.endswith(f"// {mark}")
    ]
    return number


def did(tile, group, deed, mark):
    return f"  tile {tile} of group {group} {deed}\n    at {BUGS}:{line(mark)}\n"


def scratch(mark):
    return f"the scratch array from bugs.hpp:{line(mark)}"


# On 3x2 tiles, 3 groups and 32 values: each kernel's kind of error, and what the error must say.
CASES = {
    "PastTheEnd": (
        "out-of-bounds access",
        did((2, 0), 2, "accesses index 32 of 'data'", "past the end"),
    ),
    "BeforeTheStart": (
        "out-of-bounds access",
        did((0, 0), 0, "accesses index -1 of 'data'", "before the start"),
    ),
    "PastASlice": (
        "out-of-bounds access",
        did((1, 1), 0, "accesses index 12 of 'data' (index 4 of a slice)", "past a slice"),
    ),
    "SliceOfTheNextArray": (
        "out-of-bounds access",
        did(
            (2, 1), 0, f"slices 4 values from index 24 of {scratch('first array')}", "slice too far"
        ),
    ),
    "UninitialisedScratch": (
        "read of uninitialised memory",
        did((2, 1), 1, f"atomically updates index 3 of {scratch('counts')}", "uninitialised"),
    ),
    "ScratchOverflow": (
        "scratchpad overflow",
        did((0, 0), 0, "asks for a scratch array of 4084 bytes, from byte 16", "overflow"),
    ),
    "ReadBeforeWrite": (
        "data race",
        did((1, 1), 0, f"writes index 0 of {scratch('cell')}", "late write"),
        did((1, 0), 0, "reads it too", "early read"),
    ),
    "ReadAfterWrite": (
        "data race",
        did((1, 1), 0, "reads index 7 of 'data'", "late read"),
        did((1, 0), 0, "writes it too", "early write"),
    ),
    "WritesOfOneValue": (
        "data race",
        did((2, 1), 0, "writes index 2 of 'data'", "same value"),
        did((1, 1), 0, "writes it too", "same value"),
    ),
    "BetweenGroups": (
        "data race",
        did((2, 0), 2, "reads index 3 of 'data'", "another group"),
        did((2, 0), 0, "writes it too", "one group"),
    ),
    "AtomicAndRead": (
        "data race",
        did((0, 1), 0, "atomically updates index 5 of 'data'", "atomic"),
        did((0, 0), 0, "reads it too", "plain read"),
    ),
    "WriteAfterSharedRead": (
        "data race",
        did((0, 0), 0, "writes index 9 of 'data'", "write after"),
        did((1, 0), 0, "reads it too", "shared read"),
    ),
    "OverlappingWidths": (
        "data race",
        did((1, 0), 0, "writes index 15 of 'data'", "narrow"),
        did((0, 0), 0, "writes it too", "wide"),
    ),
    "ReadIntoAuto": (
        "data race",
        did((2, 1), 0, "reads index 1 of 'data'", "held"),
        did((2, 0), 0, "writes it too", "overwritten"),
    ),
    "EarlyReturn": (
        "divergent barrier",
        did((0, 0), 0, "waits at a barrier, with 4 more", "not reached by all"),
        "tile (1, 1) of group 0 returns without reaching it",
    ),
    "TwoBarriers": (
        "divergent barrier",
        did((0, 0), 0, "waits at a barrier, with 4 more", "most wait here"),
        did((2, 1), 0, "waits at a different one", "one waits here"),
    ),
    "WaitsOnAPlainLoad": (
        "data race",
        did((2, 1), 0, "writes index 0 of 'data'", "flag"),
        did((0, 0), 0, "reads it too", "poll"),
    ),
    "WaitsForAnotherGroup": ("deadlock", did((0, 0), 0, "spins on index 0 of 'data'", "spin")),
}


def run(name, fixed, **settings):
    data = np.zeros(32, np.int32)
    with smalt.use_emulator("3x2", **{"scratch_bytes": 4096, "seed": 0, "checks": True} | settings):
        smalt.load_kernel(BUGS, name)(data, fixed, groups=3)
    return data


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", CASES)
def test_a_bug_is_located_and_its_twin_passes(name):
    kind, *parts = CASES[name]
    with pytest.raises(RuntimeError, match=f"^{kind} in kernel {name} on emu:") as caught:
        run(name, False)
    for part in parts:
        assert part in str(caught.value)
    run(name, True)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("Waits")])
def test_the_verdict_does_not_depend_on_the_schedule(name):
    """Those that spin are left out, since each takes a second to find."""
    for seed in range(1, 20):
        with pytest.raises(RuntimeError, match=f"^{CASES[name][0]}"):
            run(name, False, seed=seed)
        run(name, True, seed=seed)


Step = namedtuple("Step", "group epoch rank action width index")
READ, WRITE, ATOMIC = range(3)


def random_step(random):
    action = random.choice([READ, WRITE, ATOMIC], p=[0.5, 0.15, 0.35])
    width = random.choice([4, 8] if action == ATOMIC else [1, 2, 4, 8])
    group, epoch = random.random(2) < [0.15, 0.4]
    return Step(
        int(group), int(epoch), random.integers(3), action, width, random.integers(16 // width)
    )


def is_race(a, b):
    """The definition in docs/emulator.md."""
    ordered = a.group == b.group and (a.rank == b.rank or a.epoch != b.epoch)
    overlap = (
        a.index * a.width < (b.index + 1) * b.width and b.index * b.width < (a.index + 1) * a.width
    )
    return overlap and not ordered and (a.action != b.action or a.action == WRITE)


def test_exactly_the_races_of_the_definition_are_found():
    """Each script is free of races but for one added step, which may or may not make one."""
    script, random = smalt.load_kernel(BUGS.with_name("script.hpp")), np.random.default_rng(0)
    races = 0
    for trial in range(2000):
        steps = []
        for step in (random_step(random) for _ in range(12)):
            if not any(is_race(step, other) for other in steps):
                steps.append(step)
        steps.insert(random.integers(len(steps) + 1), random_step(random))
        expected = any(itertools.starmap(is_race, itertools.combinations(steps, 2)))
        races += expected
        outcome = pytest.raises(RuntimeError, match=r"^data race") if expected else nullcontext()
        with smalt.use_emulator("3x1", seed=trial % 5, checks=True), outcome:
            script(np.array(steps, np.int32), np.zeros(16, np.uint8), 2, groups=2)
    assert 500 < races < 1500


def test_a_seed_picks_a_schedule_and_repeats_it():
    def outcomes():
        return [run("ReadAfterWrite", False, seed=seed, checks=False)[8] for seed in range(12)]

    first = outcomes()
    assert set(first) == {0, 1}
    assert outcomes() == first


def test_bounds_are_checked_even_with_checks_off():
    with pytest.raises(RuntimeError, match="out-of-bounds"):
        run("PastTheEnd", False, checks=False)


def test_a_failed_launch_leaves_host_arrays_alone():
    data = np.zeros(32, np.int32)
    with smalt.use_emulator(), pytest.raises(RuntimeError, match="out-of-bounds"):
        smalt.load_kernel(BUGS, "PastTheEnd")(data, False)
    assert not data.any()


@pytest.mark.parametrize("tiles", ["1x1", "1x32", "16x8", "32x32"])
def test_grids_of_any_size_meet_at_barriers(tiles):
    rows = np.arange(2 * 400, dtype=np.float32).reshape(2, 400)
    expected = rows[:, ::-1].copy()
    with smalt.use_emulator(tiles, scratch_bytes=4096, seed=3):
        smalt.load_kernel(BUGS.with_name("language.hpp"), "ReverseRows")(rows, 400)
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tiles": "33x1"}, "33x1"),
        ({"tiles": "0x4"}, "0x4"),
        ({"tiles": (4, 4)}, r"\(4, 4\)"),
        ({"scratch_bytes": -1}, "-1 bytes"),
        ({"seed": -2}, "seed is -2"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message), smalt.use_emulator(**settings):
        pass


def test_settings_end_with_their_block():
    with smalt.use_emulator("5x3", scratch_bytes=100) as device:
        with smalt.use_emulator("2x1"):
            assert (device.architecture, device.scratchpad_bytes) == ("2x1 tiles", 100)
        assert device.architecture == "5x3 tiles"


@pytest.mark.parametrize("tiles", ["16", "16x", "16x8x2", "64x1", "ax2"])
def test_a_bad_variable_is_named(tiles):
    result = python("import smalt; smalt.use_device('emu').__enter__()", SMALT_EMU_TILES=tiles)
    assert f"SMALT_EMU_TILES is '{tiles}'" in result.stderr


def test_variables_set_the_grid_and_kernels_print(tmp_path):
    (tmp_path / "hello.hpp").write_text("""struct Hello {
      void operator()(smalt::Group& group) const {
        printf("%d/%ld ", group.rank(), group.scratch_capacity<char>());
      }
    };""")
    code = f"import smalt; smalt.load_kernel({str(tmp_path / 'hello.hpp')!r})(groups=1); print('.')"
    variables = {"SMALT_DEVICE": "emu", "SMALT_EMU_TILES": "3x2", "SMALT_EMU_SCRATCH": "96"}
    ordered = python(code, **variables, SMALT_EMU_SEED="0", SMALT_TRACE="1")
    assert ordered.stdout == "0/96 1/96 2/96 3/96 4/96 5/96 .\n"
    assert ordered.stderr.splitlines() == [
        "smalt: emu: Hello [custom] groups=1 size=6 scratch=96",
        "smalt: emu: launching 3x2 tiles in each of 1 groups",
    ]
    shuffled = python(code, **variables, SMALT_EMU_SEED="7").stdout
    assert shuffled != ordered.stdout
    assert sorted(shuffled.split()) == sorted(ordered.stdout.split())


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_inside_a_kernel():
    commands = ["set breakpoint pending on", "break racy_sum.hpp:13 if rank == 3", "run"]
    commands += ["print rank", "print values.size_", "backtrace"]
    options = [word for command in commands for word in ("-ex", command)]
    result = subprocess.run(
        ["gdb", "-batch", "-nx", *options, "--args", sys.executable, EXAMPLES / "racy_sum.py"],
        env=os.environ | {"SMALT_DEVICE": "emu", "SMALT_EMU_TILES": "2x2", "DEBUGINFOD_URLS": ""},
        capture_output=True,
        text=True,
    )
    assert "$1 = 3\n$2 = 1000\n#0  Sum::operator()" in result.stdout, result.stdout + result.stderr


def test_checking_takes_memory_in_proportion_to_the_buffers():
    code = f"""
import json, re, numpy as np, smalt
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
vincr, peaks = smalt.load_kernel({str(EXAMPLES / "vincr.hpp")!r}), []
x = np.ones(1 << 22, np.float32)
for size in 1 << 10, 1 << 20, 1 << 22:
    vincr(x[:size])
    peaks.append(peak())
print(json.dumps(peaks))
"""
    base, small, large = json.loads(python(code, SMALT_DEVICE="emu", SMALT_EMU_TILES="16x8").stdout)
    # The device's copy, and an eight-byte record of the last read and the last write of each float.
    assert (small - base) / (4 << 20) < 6
    assert (large - base) / (16 << 20) < 6

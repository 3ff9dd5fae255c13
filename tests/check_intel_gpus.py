"""Compiles the installed SYCL module's kernels for Intel's GPUs and for AMX, and checks the code.

It needs neither, only a recent `ocloc` on the PATH. It takes each kernel's SPIR-V from the module
itself, which is what a device's driver is given.
"""

import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from smalt._oneapi import built_release, record_path

# Each family's name for ocloc, and the sub-group size of its XMX units.
FAMILIES = {"DG2": ("acm-g10", 8), "PVC": ("pvc", 16), "BMG": ("bmg-g21", 16)}
TILE_KERNELS = {"Probe", "TileGemm", "TileAttention", "Search", "TileMarks"}
TILE_KERNELS |= {"MlpForward", "MlpBackward", "MlpJets"}
AMX_SECONDS = 120  # A kernel takes a few, or never finishes; see Tile<Amx>.


@dataclass
class Image:
    path: Path
    name: str
    uses_float64: bool

    @property
    def tile(self):
        """A tuned kernel's template, and the unit that multiplies its tiles."""
        found = re.fullmatch(r"intel::(\w+)<intel::(Amx|Fma<\d+>|Xmx<\d+>) ?>", self.name)
        return found and found.groups()


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr).strip() or f"status {done.returncode}")
    return done.stdout


def tool(name):
    return Path(record_path().read_text().splitlines()[1]).parent / name


def capabilities(spirv):
    """They follow the header, as instructions of two words."""
    op_capability, at = 2 << 16 | 17, 20
    while (words := struct.unpack_from("<II", spirv, at))[0] == op_capability:
        yield words[1]
        at += 8


def extract(folder):
    float64 = 10
    module = record_path().with_suffix(".so")
    output_of(tool("compiler/clang-offload-extract"), "-q", module, cwd=folder)
    for path in sorted(folder.iterdir()):
        spirv = path.read_bytes()
        if mangled := re.search(rb"_ZTSN5smalt5intel3Run\w+", spirv):
            name = output_of("c++filt", mangled[0]).replace("smalt::", "")
            kernel = re.search(r"Run<(.*), 0ul>", name)[1]
            yield Image(path, kernel, float64 in capabilities(spirv))


def check_gpu(family, image):
    """Returns a line of facts, and any faults."""
    device, lanes = FAMILIES[family]
    if family == "DG2" and image.uses_float64:
        return "", [] if "double" in image.name else ["uses float64, so DG2 would drop it"]
    folder = image.path.with_name(f"{image.path.name}.{family}")
    folder.mkdir()
    options = ["-device", device, "-options", "-cl-fp32-correctly-rounded-divide-sqrt"]
    dump = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    is_xmx = image.tile and image.tile[1] == f"Xmx<{lanes}>"
    try:
        command = ["compile", "-spirv_input", "-file", image.path, "-output_no_suffix"]
        output_of(
            "ocloc", *command, "-output", "k", *options, cwd=folder, env=dump if is_xmx else None
        )
    except RuntimeError as error:
        return "", [f"does not compile: {error}"]
    binary = (folder / "k.bin").read_bytes()
    if b"smalt5intel3Run" not in binary:
        return "", ["was dropped"]
    if not is_xmx:
        return "", []
    dpas = max(len(re.findall(r"^\s+dpas", f.read_text(), re.M)) for f in folder.glob("*.asm"))
    spill, stack = (
        max(map(int, re.findall(key + rb":\s+(\d+)", binary)), default=0)
        for key in (b"spill_size", b"private_size")
    )
    faults = ["has no dpas instruction"] * (dpas == 0)
    faults += ["spills"] * (spill + stack > 0)
    return f"{dpas} dpas, {spill} bytes spilled, {stack} bytes of stack", faults


def check_amx(image):
    """The same for Sapphire Rapids, through the CPU device's own compiler."""
    source, program = (image.path.with_name(image.path.name + end) for end in (".spv", ".amx"))
    shutil.copy(image.path, source)
    command = [tool("opencl-aot"), "--device=cpu", "--march=spr", source, "-o", program]
    try:
        output_of(*command, timeout=AMX_SECONDS)
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        return "", [f"does not compile: {error}"]
    # The machine code is an ELF file inside another.
    outer = program.read_bytes()
    program.write_bytes(outer[outer.index(b"\x7fELF", 1) :])
    code = output_of("objdump", "-d", program)
    functions = re.split(r"^\w+ <", code, flags=re.M)
    multiplying = [text.partition(">")[0] for text in functions if "tdpbf16ps" in text]
    faults = ["has no AMX product"] * (not multiplying)
    # An entry is named after its kernel's type.
    faults += ["multiplies outside its entry"] * any("_ZTS" not in name for name in multiplying)
    return f"{code.count('tdpbf16ps')} tdpbf16ps", faults


def report(target, check, images):
    """Returns the number of faults."""
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for image, (facts, faults) in zip(images, pool.map(check, images), strict=True):
            failures += len(faults)
            if findings := "; ".join(filter(None, [facts, *faults])):
                print(target, image.name, findings, sep="  ", flush=True)
    return failures


def main():
    if built_release() is None or shutil.which("ocloc") is None:
        return "this needs `smalt install-sycl`, and ocloc on the PATH; see docs/intel-gpus.md"
    with tempfile.TemporaryDirectory() as folder:
        images = list(extract(Path(folder)))
        tiles = {image.tile for image in images if image.tile and "Fma" not in image.name}
        assert tiles == set(product(TILE_KERNELS, ["Amx", "Xmx<8>", "Xmx<16>"]))
        failures = report("AMX", check_amx, [image for image in images if "Amx" in image.name])
        for family, (_, lanes) in FAMILIES.items():
            own = [image for image in images if not image.tile or f"<{lanes}>" in image.name]
            failures += report(family, partial(check_gpu, family), own)
            left_out = sum(image.uses_float64 for image in own) * (family == "DG2")
            print(f"{family}: {len(own) - left_out} kernels; {left_out} need float64", flush=True)
    return f"{failures} faults" if failures else 0


if __name__ == "__main__":
    sys.exit(main())

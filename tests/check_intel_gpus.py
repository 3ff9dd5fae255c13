"""Compiles the installed SYCL module's kernels for Intel's GPUs, and checks the machine code.

It needs no GPU, only a recent `ocloc` on the PATH. It takes each kernel's SPIR-V from the module
itself, which is what a GPU's driver is given.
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
from pathlib import Path

from smalt._oneapi import built_release, record_path

# Each family's name for ocloc, and the sub-group size of its XMX units.
FAMILIES = {"DG2": ("acm-g10", 8), "PVC": ("pvc", 16), "BMG": ("bmg-g21", 16)}
XMX_KERNELS = {"Probe", "TileGemm", "TileAttention", "Search", "TileMarks"}
XMX_KERNELS |= {"MlpForward", "MlpBackward", "MlpJets"}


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


def capabilities(spirv):
    """They follow the header, as instructions of two words."""
    op_capability, at = 2 << 16 | 17, 20
    while (words := struct.unpack_from("<II", spirv, at))[0] == op_capability:
        yield words[1]
        at += 8


def extract(folder):
    float64 = 10
    compiler = Path(record_path().read_text().splitlines()[1])
    tool = compiler.parent / "compiler" / "clang-offload-extract"
    output_of(tool, "-q", record_path().with_suffix(".so"), cwd=folder)
    for path in sorted(folder.iterdir()):
        spirv = path.read_bytes()
        if mangled := re.search(rb"_ZTSN5smalt5intel3Run\w+", spirv):
            name = output_of("c++filt", mangled[0]).replace("smalt::", "")
            kernel = re.search(r"Run<(.*), 0ul>", name)[1]
            yield Image(path, kernel, float64 in capabilities(spirv))


def check(image, family):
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


def main():
    if built_release() is None or shutil.which("ocloc") is None:
        return "this needs `smalt install-sycl`, and ocloc on the PATH; see docs/intel-gpus.md"
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        images = list(extract(Path(folder)))
        for family, (_, lanes) in FAMILIES.items():
            own = [image for image in images if not image.tile or f"<{lanes}>" in image.name]
            assert {image.tile[0] for image in own if "Xmx" in image.name} == XMX_KERNELS
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                results = list(pool.map(check, own, [family] * len(own)))
            for image, (facts, faults) in zip(own, results, strict=True):
                failures += len(faults)
                if facts or faults:
                    print(family, image.name, "; ".join(filter(None, [facts, *faults])), sep="  ")
            left_out = sum(image.uses_float64 for image in own) * (family == "DG2")
            print(f"{family}: {len(own) - left_out} kernels; {left_out} need float64", flush=True)
    return f"{failures} faults" if failures else 0


if __name__ == "__main__":
    sys.exit(main())

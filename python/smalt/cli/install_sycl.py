"""Add Intel GPUs: install Intel's DPC++ compiler, and build the SYCL module with it."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from smalt import _core
from smalt._oneapi import record_path, series

_TESTED_RELEASE = "2025.3.2"
_OLDEST_SERIES = (2025, 1)
# conda-forge's TBB, which the CPU device needs, wants a newer libstdc++ than many systems have.
# Intel's own build does not, and the loader reuses it once the module has brought it in.
_TBB = "tbb==2022.3.0"
_TBB_FOLDER = "smalt_sycl_tbb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--toolchain",
        type=Path,
        metavar="FOLDER",
        help="a folder that has bin/icpx, or a new one to install DPC++ in; "
        "default: share/smalt in this environment",
    )


def run(arguments: argparse.Namespace) -> int:
    if platform.machine() != "x86_64":
        raise RuntimeError(f"DPC++ runs on x86_64, and this machine is {platform.machine()}")
    modules = record_path().parent
    if not os.access(modules, os.W_OK):
        raise RuntimeError(f"cannot write to {modules}; install Smalt in a virtual environment")
    runtime = _installed_runtime()
    wanted = runtime or _TESTED_RELEASE
    _check_age(wanted, "this environment's intel-sycl-rt")
    default = Path(sys.prefix, "share", "smalt", f"dpcpp-{series(wanted)}")
    toolchain = (arguments.toolchain or default).absolute()
    compiler = toolchain / "bin" / "icpx"
    if not compiler.exists():
        _install_toolchain(toolchain, wanted)
    release = _release_of(compiler)
    _check_age(release, str(compiler))
    if runtime and series(runtime) != series(release):
        raise RuntimeError(
            f"{compiler} is DPC++ {release}, but this environment has the SYCL runtime {runtime}; "
            "give a toolchain of that release, or leave out --toolchain"
        )

    # Built beside its final place, so that a running process never sees half a file.
    with tempfile.TemporaryDirectory(dir=modules) as name:
        work = Path(name)
        tbb = (
            _install_tbb(work, modules / _TBB_FOLDER) if (toolchain / "conda-meta").exists() else []
        )
        print(
            f"Building the SYCL module with DPC++ {release}, which takes a few minutes", flush=True
        )
        library = _build(compiler, work, modules.parent, tbb)
        record_path().unlink(missing_ok=True)
        library.replace(modules / library.name)
    record_path().write_text(f"{release}\n{compiler}\n{_core.kernel_headers_digest()}\n")
    return _report()


def _installed_runtime() -> str | None:
    """The release that PyTorch for XPU or dpnp has brought."""
    try:
        return importlib.metadata.version("intel-sycl-rt")
    except importlib.metadata.PackageNotFoundError:
        return None


def _check_age(release: str, what: str) -> None:
    if tuple(map(int, series(release).split("."))) < _OLDEST_SERIES:
        raise RuntimeError(f"{what} is release {release}; Smalt needs 2025.1 or later")


def _release_of(compiler: Path) -> str:
    found = re.search(r"\b20\d\d\.\d+\.\d+", _call("run DPC++", compiler, "--version"))
    if not found:
        raise RuntimeError(f"{compiler} is not Intel's DPC++ compiler")
    return found[0]


def _install_toolchain(folder: Path, release: str) -> None:
    # The installers may replace a folder that exists.
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} has no bin/icpx and is not empty; remove it or name another")
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise RuntimeError(
            "installing DPC++ needs micromamba, mamba or conda on the PATH; install one of them, "
            "or name the compiler's folder of a oneAPI installation with --toolchain"
        )
    version = _TESTED_RELEASE if series(release) == series(_TESTED_RELEASE) else series(release)
    print(f"Installing DPC++ {version} (3 GB, under Intel's licence) in {folder}", flush=True)
    if folder.exists():
        folder.rmdir()
    packages = [f"{name}={version}" for name in ("dpcpp_impl_linux-64", "intel-opencl-rt")]
    options = ["--yes", "--prefix", str(folder), "--channel", "conda-forge", "--override-channels"]
    try:
        _call("install DPC++", installer, "create", *options, *packages)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Or the next run would take it for complete.
        raise


def _install_tbb(work: Path, folder: Path) -> list[str]:
    """Returns the flags that link it."""
    library = folder / "libtbb.so.12"
    if not library.exists():
        if importlib.util.find_spec("pip"):
            install = [sys.executable, "-m", "pip", "install", "--ignore-installed"]
        elif uv := shutil.which("uv"):
            install = [uv, "pip", "install", "--python", sys.executable]
        else:
            raise RuntimeError(f"fetching {_TBB} needs pip; run `python -m ensurepip`")
        _call(f"fetch {_TBB}", *install, "--no-deps", "--prefix", work / "tbb", _TBB)
        next((work / "tbb").rglob(library.name)).parent.rename(folder)
    return [f"-Wl,-rpath,$ORIGIN/{folder.name}", "-Wl,--no-as-needed", str(library)]


def _build(compiler: Path, work: Path, libraries: Path, link_flags: list[str]) -> Path:
    """The same steps as in src/backends/sycl/CMakeLists.txt."""
    headers = libraries.parent / "include"
    portable = headers / "smalt" / "portable"
    sources = portable / "backends" / "sycl" / "dpcpp"
    command = [str(compiler), *(sources / "flags.txt").read_text().split()]

    def compile_one(source: Path) -> Path:
        output = work / f"{source.stem}.o"
        flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", f"-I{headers}", f"-I{portable}"]
        _call(f"compile {source.name}", *command, *flags, "-c", source, "-o", output)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sorted(sources.glob("*.cpp"), reverse=True)))
    library = work / "smalt_sycl.so"
    link_flags = [*link_flags, f"-L{libraries}", "-lsmalt", f"-Wl,-rpath,{compiler.parents[1]}/lib"]
    _call("link the module", *command, "-shared", *objects, *link_flags, "-o", library)
    return library


def _report() -> int:
    """Asks a new process, which has loaded no earlier module."""
    code = (
        "import json, smalt; print(json.dumps([[d.name, d.description] for d in smalt.devices()]"
        " + [[name, 'not available: ' + why] for name, why in smalt._core.missing_backends()]))"
    )
    lines = json.loads(_call("list the devices", sys.executable, "-c", code).splitlines()[-1])
    for name, text in lines:
        if name.startswith("sycl"):
            print(f"{name:<8}{text}")
    return 0 if any(name == "sycl:0" for name, _ in lines) else 1


def _call(action: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"could not {action}:\n{(done.stdout + done.stderr)[-4000:].strip()}")
    return done.stdout

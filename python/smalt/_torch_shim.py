"""What `smalt.torch` registers: its devices, and the C++ between PyTorch and the core.

It is outside `smalt.torch` so that building ahead of time registers no device.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from smalt import __version__, _core, settings
from smalt._devices import devices, resolve_device

_OLDEST_PYTORCH = "2.11.0.dev0"  # PyTorch's version string compares as a version.
_PREFIX = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
SOURCES = _PREFIX / "include/smalt/portable/torch_shim"
_INCLUDES = (_PREFIX / "include", _PREFIX / "include/smalt/portable")


def choose_devices() -> list[_core.Device]:
    """The selected device, then its peers, so that no rank of a job lands on a slower kind."""
    first = resolve_device("auto")

    def family(device: _core.Device) -> tuple[str, str]:
        return device.name.partition(":")[0], device.kind

    return [first, *(each for each in devices() if each != first and family(each) == family(first))]


def shim_image() -> bytes:
    """The shared library, from the cache if it is there."""
    return _core.compile_cached(_cache_key(), _compile)


def cache_shim_in(folder: str) -> None:
    """Puts the shared library in another cache, compiling it at most once."""
    image = shim_image()
    with settings.override(cache_dir=folder):
        _core.compile_cached(_cache_key(), lambda: image)


def _cache_key() -> str:
    if torch.__version__ < _OLDEST_PYTORCH:
        raise ImportError(
            f"smalt.torch needs PyTorch 2.11 or later, but this is {torch.__version__}; "
            "run: pip install --upgrade torch"
        )
    digest = hashlib.sha256()
    for path in _files_read():
        digest.update(path.read_bytes())
    # A shim for another PyTorch may load and then crash. The compiler is left out, so that the
    # cache serves a machine that has none.
    identity = (__version__, torch.__version__, torch.version.git_version, _TORCH, _abi_flag())
    return f"pytorch shim {identity} {digest.hexdigest()}"


def _files_read() -> list[Path]:
    """The sources, and every header of ours that they may include."""
    files = sorted(SOURCES.iterdir())
    for file in files:  # It grows.
        for name in re.findall(r'#\s*include\s*["<](.+?)[">]', file.read_text("utf-8")):
            places = (folder / name for folder in (file.parent, *_INCLUDES))
            files += [place for place in places if place not in files and place.is_file()]
    return files


def compile_flags() -> list[str]:
    """How the sources are compiled."""
    flags = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", _abi_flag()]
    flags += ["-DUSE_XPU"] * torch._C._has_xpu  # It changes the layout of PyTorch's dispatch stubs.
    flags += [f"-I{folder}" for folder in _INCLUDES]
    # conda puts PyTorch's headers and libraries in the environment's own folders.
    places = [_TORCH / "include", Path(sys.prefix, "include")]
    return flags + [f"-isystem{place}" for place in places if (place / "ATen").is_dir()]


def _abi_flag() -> str:
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def _compiler() -> list[str]:
    try:
        return _core.find_compiler(
            "smalt.torch needs a C++20 compiler once for each PyTorch version"
        )
    except RuntimeError as error:
        raise ImportError(
            f"{error}; or run `smalt build-torch` where there is one, and keep its cache"
        ) from None


def _compile() -> bytes:
    compiler = _compiler()
    print(
        f"smalt: building the device for PyTorch {torch.__version__}; this takes about a minute, "
        "and happens once",
        file=sys.stderr,
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="smalt-") as folder:
        # As one unit, since PyTorch's headers take longer to read than any of the files.
        unit, library = Path(folder, "shim.cpp"), Path(folder, "shim.so")
        unit.write_text("".join(f"#include <{p.name}>\n" for p in sorted(SOURCES.glob("*.cpp"))))
        command = [*compiler, *compile_flags(), f"-I{SOURCES}", "-shared", str(unit)]
        # All three libraries are loaded before the shim is, so it needs no search path.
        command += [f"-L{Path(place, 'lib')}" for place in (_PREFIX, _TORCH, sys.prefix)]
        command += ["-lsmalt", "-lc10", "-ltorch_cpu", "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise ImportError(
                f"smalt.torch does not compile against PyTorch {torch.__version__}:\n"
                + result.stderr[-8000:]
            )
        return library.read_bytes()

"""Finding the device of another library's SYCL queue, once it is safe to touch."""

import re
from pathlib import Path

from smalt import _core
from smalt._core import Device

_REMEDY = "run `smalt install-sycl`, which builds for the installed runtime"


def device_of_queue(queue: int, library: str, release: str | None = None) -> Device:
    """The device of the `sycl::queue` at that address.

    `library` made it, with the DPC++ `release` if that is known. A queue means nothing to another
    runtime than its own, so that is checked first.
    """
    ours = built_release()
    if ours and release and series(ours) != series(release):
        raise RuntimeError(
            f"{library} has loaded the SYCL runtime {release}, but Smalt was built for {ours}; "
            + _REMEDY
        )
    _core.find_device("sycl")
    runtimes = _loaded_runtimes()
    if len(runtimes) > 1:
        raise RuntimeError(
            f"{library} and Smalt have loaded different SYCL runtimes, {' and '.join(runtimes)}; "
            + _REMEDY
        )
    device = _core.device_of_sycl_queue(queue)
    if device is None:
        raise ValueError(
            f"{library}'s array is in a SYCL context or on a device that `smalt devices` does not "
            "list; use the default context, and ZE_FLAT_DEVICE_HIERARCHY=FLAT on a GPU with stacks"
        )
    return device


def torch_release(number: str) -> str:
    """`torch.version.xpu`, such as "20250302", as "2025.3.2"."""
    return f"{number[:4]}.{int(number[4:6])}.{int(number[6:] or 0)}"


def series(release: str) -> str:
    """The part that libraries must share, such as "2025.3"."""
    return ".".join(release.split(".")[:2])


def record_path() -> Path:
    """The file whose lines are the SYCL module's DPC++ release, compiler and headers' digest."""
    return _core.module_directory() / "smalt_sycl.txt"


def built_release() -> str | None:
    return record_path().read_text().partition("\n")[0] if record_path().exists() else None


def _loaded_runtimes() -> list[str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(r" (/.*/libsycl\.so[.\d]*)$", maps, re.MULTILINE)))

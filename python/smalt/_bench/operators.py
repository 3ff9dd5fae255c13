"""Single operators on the PyTorch device, tiny and large, beside PyTorch's own."""

import importlib.util
import math
from collections.abc import Iterator

from smalt._bench import Result, Workload, count_text, in_new_process
from smalt._core import Device


def compare(device: Device, pattern: str = "") -> Iterator[Result]:
    """Yields nothing where PyTorch has no device of its own to check against."""
    native = device.name.partition(":")[0]
    if native not in ("cpu", "cuda") or not importlib.util.find_spec("torch"):
        return
    large = str(1 << (24 if device.kind == "gpu" else 20))
    ours, theirs = (
        in_new_process(
            *("-m", "smalt._bench._operator_cases", place, large, pattern),
            SMALT_DEVICE=device.name,
            SMALT_STRICT="1",
        )
        for place in ("smalt", native)
    )
    for one, other in zip(ours, theirs, strict=True):
        scale = max(map(abs, other["digest"][1:]), default=0)
        pairs = zip(one["digest"], other["digest"], strict=False)
        if not all(math.isclose(a, b, abs_tol=1e-3 * scale) for a, b in pairs):
            raise RuntimeError(f"{one['name']} gives {one['digest']}, not {other['digest']}")
        size = f"{count_text(one['count'])} elements"
        yield Result(
            "operators", one["name"], size, one["seconds"], peers={"PyTorch": other["seconds"]}
        )


WORKLOADS: dict[str, Workload] = {"operators": lambda device, _peers: compare(device)}

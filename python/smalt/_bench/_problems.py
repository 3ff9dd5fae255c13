"""The models that the network workloads time."""

from dataclasses import dataclass, field
from typing import Any

from smalt._core import Device


@dataclass(frozen=True)
class Problem:
    """A model, and the batch that it is timed on."""

    inputs: int
    outputs: int
    width: int
    depth: int
    gpu_log2_rows: int
    cpu_log2_rows: int
    tcnn_microseconds: tuple[float, float]  # tiny-cuda-nn 2.0 at its best on an H100 SXM.
    encoding: dict[str, Any] = field(default_factory=lambda: {"otype": "Identity"})
    loss: str = "L2"

    def rows_on(self, device: Device) -> int:
        logarithms = {"gpu": self.gpu_log2_rows, "cpu": self.cpu_log2_rows, "emulator": 7}
        return 1 << logarithms[device.kind]

    @property
    def is_plain(self) -> bool:
        return bool(self.encoding["otype"] == "Identity")

    @property
    def config(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding,
            "network": {"n_neurons": self.width, "n_hidden_layers": self.depth},
            "loss": {"otype": self.loss},
            "optimizer": {"otype": "SGD" if self.is_plain else "Adam"},
        }


def _grid(log2_entries: int, growth: float) -> dict[str, Any]:
    sizes = {"n_levels": 16, "n_features_per_level": 2, "base_resolution": 16}
    return {
        "otype": "HashGrid",
        "log2_hashmap_size": log2_entries,
        "per_level_scale": growth,
    } | sizes


_ONE_BLOB = {"otype": "OneBlob", "n_bins": 64}
PROBLEMS = {
    "mlp64": Problem(64, 64, 64, 4, 20, 17, (1643, 158)),
    "mlp64-small": Problem(64, 64, 64, 4, 13, 13, (66, 13.5)),
    "mlp64-deep": Problem(64, 64, 64, 12, 20, 15, (3636, 282)),
    "mlp16": Problem(16, 16, 16, 4, 22, 18, (799, 100)),
    "mlp32": Problem(32, 32, 32, 4, 21, 17, (1429, 123)),
    "mlp128": Problem(128, 128, 128, 4, 20, 15, (3899, 707)),
    "image": Problem(2, 3, 64, 2, 18, 14, (449, 74), _grid(15, 1.5), "RelativeL2"),
    "field": Problem(3, 16, 64, 1, 18, 14, (962, 176), _grid(19, 1.447)),
    "oneblob": Problem(2, 3, 128, 5, 18, 14, (1141, 147), _ONE_BLOB, "RelativeL2"),
}

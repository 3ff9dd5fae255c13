"""What `import tiny_dpcpp_nn` gives: that library's arguments, on smalt.tcnn's modules.

Parameters are always float32 and in tiny-cuda-nn's layout, so its checkpoints do not load.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from smalt.tcnn import modules
from smalt.tcnn.modules import free_temporary_memory

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory"]

_PADDING = 16


class Network(modules.Network):
    """An MLP. Its input is padded with ones if `use_bias`, and otherwise with zeros."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        store_params_as_full_precision: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float16,
        use_bias: bool = True,
    ) -> None:
        config = {**network_config, "otype": "MLP"}
        zeros = 0 if use_bias else -n_input_dims % _PADDING
        super().__init__(n_input_dims + zeros, n_output_dims, config, _seed(), dtype=dtype)
        self._zeros = zeros
        self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(nn.functional.pad(x, (0, self._zeros)) if self._zeros else x)


class Encoding(modules.Encoding):
    """An encoding, padded to `n_output_dims` with zeros for a grid and ones otherwise."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        n_output_dims: int | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        store_params_as_full_precision: bool = True,
    ) -> None:
        super().__init__(n_input_dims, {"indexing": "1.x", **encoding_config}, _seed(), dtype)
        self._padding = 0 if n_output_dims is None else n_output_dims - self.n_output_dims
        if self._padding < 0:
            raise ValueError(
                f"n_output_dims is {n_output_dims}; the encoding needs {self.n_output_dims} or more"
            )
        self.n_output_dims += self._padding
        self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        y, filler = super().forward(x), 0 if len(self.params) else 1
        return nn.functional.pad(y, (0, self._padding), value=filler) if self._padding else y


class NetworkWithInputEncoding(nn.Module):
    """Two submodules, `encoding` and `network`. The network's config comes first."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        encoding_config: Mapping[str, Any],
        device: str | torch.device | None = None,
        store_params_as_full_precision: bool = True,
        dtype: torch.dtype = torch.float16,
        use_bias: bool = True,
    ) -> None:
        super().__init__()
        self.n_input_dims, self.n_output_dims = n_input_dims, n_output_dims
        self.encoding = Encoding(n_input_dims, encoding_config, device=device)
        self.network = Network(
            self.encoding.n_output_dims,
            n_output_dims,
            network_config,
            device=device,
            dtype=dtype,
            use_bias=use_bias,
        )

    @property
    def params(self) -> nn.Parameter:
        """The network's alone."""
        return self.network.params

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.network(self.encoding(x))
        return y


def _seed() -> int:
    """That library takes no seed, so each module draws one from PyTorch's generator."""
    return int(torch.randint(2**31, (), device="cpu"))

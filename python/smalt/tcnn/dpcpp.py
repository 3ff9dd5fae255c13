"""What `import tiny_dpcpp_nn` gives: that library's arguments, on smalt.tcnn's modules.

Parameters are always float32 and in tiny-cuda-nn's layout, so its checkpoints do not load.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from smalt.tcnn import modules
from smalt.tcnn.modules import _Derived, free_temporary_memory

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory"]

_PADDING = 16


def _from_config(key: str) -> _Derived[Any]:
    return _Derived(lambda self: json.loads(self._spec)["network"][key])


def _from_submodule(name: str, attribute: str) -> _Derived[Any]:
    return _Derived(lambda self: getattr(getattr(self, name), attribute))


class _Attributes:
    """What each of that library's modules has."""

    device: _Derived[torch.device] = _Derived(lambda self: self.params.device)
    store_params_as_full_precision = True
    use_bias = True


class Network(_Attributes, modules.Network):
    """An MLP. Its input is padded with ones if `use_bias`, and otherwise with zeros."""

    name = "network"
    width = _from_config("n_neurons")
    n_hidden_layers = _from_config("n_hidden_layers")
    activation = _from_config("activation")
    output_activation = _from_config("output_activation")

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        store_params_as_full_precision: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        use_bias: bool = True,
    ) -> None:
        config = {**network_config, "otype": "MLP"}
        zeros = 0 if use_bias else -n_input_dims % _PADDING
        super().__init__(n_input_dims + zeros, n_output_dims, config, _seed(), dtype=dtype)
        self.n_input_dims, self._zeros, self.use_bias = n_input_dims, zeros, use_bias
        self.network_config = network_config
        self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(nn.functional.pad(x, (0, self._zeros)) if self._zeros else x)

    def derivatives(self, x: Tensor, order: int = 1) -> tuple[Tensor, ...]:
        y, *slopes = super().derivatives(nn.functional.pad(x, (0, self._zeros)), order)
        return y, *(each[..., : self.n_input_dims] for each in slopes)

    def to_torch(self) -> nn.Module:
        plain = super().to_torch()
        if not self._zeros:
            return plain
        return nn.Sequential(nn.ConstantPad1d((0, self._zeros), 0), plain)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_format"] == 1 and self._zeros:  # It counted the zeros as inputs.
            self.n_input_dims, self.use_bias = self.n_input_dims - self._zeros, False


class Encoding(_Attributes, modules.Encoding):
    """An encoding, padded to `n_output_dims` with zeros for a grid and ones otherwise."""

    name = "encoding"
    encoding_name: _Derived[str] = _Derived(lambda self: self.encoding_config["otype"])
    padded_output_dims: int | None = None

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
        self.encoding_config, self.padded_output_dims = encoding_config, n_output_dims
        self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        return self._padded(super().forward(x))

    def derivatives(self, x: Tensor, order: int = 1) -> tuple[Tensor, ...]:
        y, *slopes = super().derivatives(x, order)
        return self._padded(y), *(nn.functional.pad(s, (0, 0, 0, self._padding)) for s in slopes)

    def to_torch(self) -> nn.Module:
        padding = nn.ConstantPad1d((0, self._padding), 0 if len(self.params) else 1)
        return nn.Sequential(super().to_torch(), padding)

    def _padded(self, y: Tensor) -> Tensor:
        filler = 0 if len(self.params) else 1
        return nn.functional.pad(y, (0, self._padding), value=filler) if self._padding else y


class NetworkWithInputEncoding(_Attributes, nn.Module):
    """Two submodules, `encoding` and `network`. The network's config comes first."""

    name = "network_with_encoding"
    encoding_config = _from_submodule("encoding", "encoding_config")
    network_config = _from_submodule("network", "network_config")
    width = _from_submodule("network", "width")
    n_hidden_layers = _from_submodule("network", "n_hidden_layers")
    activation = _from_submodule("network", "activation")
    output_activation = _from_submodule("network", "output_activation")
    dtype = _from_submodule("network", "dtype")
    loss_scale = _from_submodule("network", "loss_scale")
    network_with_encoding: _Derived[nn.Sequential] = _Derived(
        lambda self: nn.Sequential(self.encoding, self.network)
    )

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        encoding_config: Mapping[str, Any],
        device: str | torch.device | None = None,
        store_params_as_full_precision: bool = True,
        dtype: torch.dtype | None = None,
        use_bias: bool = True,
    ) -> None:
        super().__init__()
        self.n_input_dims, self.n_output_dims, self.use_bias = n_input_dims, n_output_dims, use_bias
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

    @property
    def max_level(self) -> int | None:
        return self.encoding.max_level

    @max_level.setter
    def max_level(self, levels: int | None) -> None:
        self.encoding.max_level = levels

    def to_torch(self) -> nn.Module:
        return nn.Sequential(self.encoding.to_torch(), self.network.to_torch())


def _seed() -> int:
    """That library takes no seed, so each module draws one from PyTorch's generator."""
    return int(torch.randint(2**31, (), device="cpu"))

"""`import tinycudann` and `import tiny_dpcpp_nn`."""

import subprocess
import sys

import pytest
import torch

from networks import reference
from networks.support import IDENTITY, error, grid, mlp
from smalt import tcnn
from smalt.tcnn import dpcpp
from tcnn.support import rand

SCRIPT = """
import importlib.util, sys
assert importlib.util.find_spec("tiny_dpcpp_nn") and "torch" not in sys.modules
from tinycudann.modules import Module, Network, rtc_set_cache_dir
import tinycudann, tiny_dpcpp_nn, smalt.tcnn, torch
assert tinycudann is smalt.tcnn and tinycudann.Network is Network
assert "smalt.torch" not in sys.modules
print(tiny_dpcpp_nn.Encoding(3, {"otype": "Identity"}, device="cpu")(torch.ones(2, 3)).sum().item())
"""


def test_smalt_run(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "smalt", "run", script]
    assert subprocess.check_output(command, text=True) == "6.0\n"


def test_patch(monkeypatch):
    for name in ("tinycudann", "tiny_dpcpp_nn"):
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.setitem(sys.modules, f"{name}.modules", None)
    tcnn.patch()
    import tiny_dpcpp_nn
    from tinycudann.modules import Encoding

    assert Encoding is tcnn.Encoding
    assert tiny_dpcpp_nn.Network is dpcpp.Network


@pytest.mark.parametrize("use_bias", [True, False])
def test_the_adapter_takes_the_network_first(use_bias, place):
    network = mlp(16, 1, otype="SwiftNetMLP", activation="relu", output_activation="linear")
    encoding = grid(otype="TiledGrid")
    module = dpcpp.NetworkWithInputEncoding(3, 2, network, encoding, place, use_bias=use_bias)
    module.encoding.params.data.mul_(1e4)
    x, table = rand(9, 3), module.encoding.params.cpu().double()
    features = reference.Network(3, None, encoding | {"indexing": "1.x"}, None)(x.double(), table)
    padded = torch.nn.functional.pad(features, (0, 8), value=float(use_bias))
    expected = reference.Network(16, 2, IDENTITY, mlp(16, 1), "float16")
    assert error(module(x.to(place)), expected(padded, module.params.cpu().double())) < 2e-3


@pytest.mark.parametrize(("config", "filler"), [(grid(), 0), (IDENTITY, 1)])
def test_the_adapter_pads_encodings(config, filler, place):
    y = dpcpp.Encoding(3, config, 16)(rand(9, 3, device=place))
    assert (y.shape, y.dtype) == ((9, 16), torch.float32)
    assert (y[:, 8:] == filler).all()
    with pytest.raises(ValueError, match="n_output_dims is 2"):
        dpcpp.Encoding(3, config, 2)

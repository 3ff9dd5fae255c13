"""`import tinycudann` and `import tiny_dpcpp_nn`."""

import copy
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
assert "smalt.torch" not in sys.modules and not smalt.settings.tcnn_float16
print(tiny_dpcpp_nn.Encoding(3, {"otype": "Identity"}, device="cpu")(torch.ones(2, 3)).sum().item())
"""


def test_smalt_run(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "smalt", "run", script]
    assert subprocess.check_output(command, text=True) == "6.0\n"


def test_the_float16_flag_reaches_child_processes():
    code = "import tinycudann, torch; print(tinycudann.Encoding(3, {})(torch.ones(1, 3)).dtype)"
    parent = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, code]
    command = [sys.executable, "-m", "smalt", "run", "--tcnn-float16", *parent]
    assert subprocess.check_output(command, text=True) == "torch.float16\n"


@pytest.mark.usefixtures("patched")
def test_patch():
    import tiny_dpcpp_nn
    from tinycudann.modules import Encoding

    assert Encoding is tcnn.Encoding
    assert tiny_dpcpp_nn.Network is dpcpp.Network


@pytest.mark.parametrize("use_bias", [True, False])
def test_the_adapter_takes_the_network_first(use_bias, place):
    network = mlp(16, 1, otype="SwiftNetMLP", activation="relu", output_activation="linear")
    encoding = grid(otype="TiledGrid")
    module = dpcpp.NetworkWithInputEncoding(
        3, 2, network, encoding, place, dtype=torch.float16, use_bias=use_bias
    )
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


@pytest.mark.parametrize("use_bias", [True, False])
def test_the_adapter_has_that_librarys_attributes(use_bias, place):
    config, encoding = mlp(32, 2, activation="relu", output_activation="sigmoid"), grid()
    network = dpcpp.Network(3, 2, config, use_bias=use_bias)
    both = dpcpp.NetworkWithInputEncoding(3, 2, config, encoding, use_bias=use_bias)
    x = rand(9, 3, device=place)
    for module in (network, copy.deepcopy(network), both):
        assert (module.n_input_dims, module.n_output_dims) == (3, 2)
        assert (module.width, module.n_hidden_layers, module.use_bias) == (32, 2, use_bias)
        assert (module.activation, module.output_activation) == ("ReLU", "Sigmoid")
        assert (module.device, module.network_config) == (torch.device(place), config)
        assert module(x).dtype == module.dtype == torch.float32
    assert (network.name, both.encoding.name) == ("network", "encoding")
    assert (both.encoding_config, both.encoding.encoding_name) == (encoding, "HashGrid")
    assert torch.equal(both.network_with_encoding(x), both(x))
    assert error(network.to_torch()(x), network(x)) < 2e-3
    network.device = "a subclass's own"
    assert network.device == "a subclass's own"

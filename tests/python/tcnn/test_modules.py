"""tinycudann's interface, stored formats, and what Smalt adds."""

import copy
import json
import os
import pickle
import warnings

import numpy as np
import pytest
import torch

import smalt
from networks import reference
from networks.support import DATA, error, grid, mlp
from networks.test_derivatives import ENCODINGS
from smalt import _core, tcnn
from tcnn.support import SMOOTH_GRID, check_loss, make, needs_cuda, rand, squares


@pytest.mark.quick
def test_attributes(place):
    encoding, network = grid(), mlp(16, 1)
    module = tcnn.NetworkWithInputEncoding(3, 2, encoding, network, 7)
    assert (module.n_input_dims, module.n_output_dims, module.seed) == (3, 2, 7)
    assert (module.dtype, module.loss_scale, module.jit_fusion) == (torch.float32, 1.0, False)
    assert module.encoding_config is encoding
    assert module.network_config is network
    assert list(module.state_dict()) == ["params"]
    assert (module.params.dtype, module.params.device) == (torch.float32, torch.device(place))
    assert module(rand(5, 3, device=place)).dtype == torch.float32
    assert "'otype': 'Grid'" in repr(module)

    harmonics = tcnn.Encoding(3, {"otype": "SphericalHarmonics"}, dtype=torch.float32)
    assert (harmonics.n_output_dims, harmonics.params.shape, harmonics.loss_scale) == (16, (0,), 1)
    assert harmonics.precision.name == "Fp32"


def test_initial_parameters_are_the_recorded_ones():
    case = json.loads((DATA / "tcnn" / "cases.json").read_text())["hash3d"]
    module = tcnn.Encoding(3, case["encoding"])
    recorded = np.load(DATA / "tcnn" / "values.npz")["hash3d/init_head"]
    assert error(module.params[:8], recorded) < 1e-6
    assert error(tcnn.Encoding(3, case["encoding"], seed=1).params[:8], recorded) > 0.1


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_config_survives_being_resolved(name):
    inputs, encoding = ENCODINGS[name]
    with smalt.use_device("cpu"), warnings.catch_warnings():
        warnings.simplefilter("error")
        module, expected = make(encoding, None, inputs=inputs)
    check_loss(module, expected, squares, rand(9, inputs))


def test_configs_as_callers_write_them():
    network = mlp(np.int64(16), 1, activation="Leaky ReLU", output_activation="none")
    encoding = grid(per_level_scale=np.float64(1.7), include_xyz=True)
    module = tcnn.NetworkWithInputEncoding(np.int64(3), 2, encoding, network)
    assert module.native_tcnn_module.hyperparams()["network"]["activation"] == "LeakyReLU"


def test_errors_name_the_fault():
    module = tcnn.Network(3, 2, mlp(16, 1)).cpu()
    with pytest.raises(RuntimeError, match=r"shape \(5, 4\); give \(batch, 3\)"):
        module(torch.zeros(5, 4))
    with pytest.raises(TypeError, match="ndarray; give a tensor"):
        module(np.zeros((5, 3)))
    with pytest.raises(RuntimeError, match="cannot run on meta tensors"):
        module(torch.zeros(5, 3, device="meta"))
    with pytest.raises(ValueError, match=r"dtype is torch\.float64"):
        tcnn.Encoding(3, grid(), dtype=torch.float64)
    for kind in (RuntimeError, ValueError):
        with pytest.raises(kind, match="Swish7"):
            tcnn.Network(3, 2, mlp(activation="Swish7"))
    module.params.data = torch.zeros(7)
    with pytest.raises(ValueError, match="params has 7 values"):
        module(torch.zeros(5, 3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(clone, place):
    module, expected = make(dict(SMOOTH_GRID))
    module.jit_fusion, module.label = True, "kept"
    module.encoding_config["n_levels"] = 1  # Callers reuse their dictionaries.
    other = clone(module)
    module.params.data.zero_()
    assert (other.jit_fusion, other.label) == (False, "kept")
    assert other.params.device == torch.device(place)
    assert other.params.any()
    check_loss(other, expected, squares, rand(9, 3))


def test_a_module_converted_to_float64_still_trains(place):
    module, expected = make()
    check_loss(module.double(), expected, squares, rand(9, 3))


@needs_cuda
def test_a_module_follows_its_tensors():
    module, expected = make()
    assert module.params.is_cuda
    with pytest.warns(UserWarning, match="copied to cuda"):
        assert module(rand(9, 3)).is_cuda
    for device in ("cuda", "cpu"):
        check_loss(module.to(device), expected, squares, rand(9, 3))
    with pytest.raises(RuntimeError, match="input is on cuda:0 and the module on cpu"):
        module(rand(9, 3, device="cuda"))


def test_named_views_tile_the_parameters(place):
    module, _ = make(grid(2), mlp(8, 1, use_biases=True))
    views = module.named_views()
    assert {name: tuple(view.shape) for name, view in views.items()} == {
        "layers.0.weight": (8, 16),
        "layers.0.bias": (8,),
        "layers.1.weight": (16, 8),
        "layers.1.bias": (16,),
        "levels.0": (64, 2),
        "levels.1": (344, 2),
    }
    counts = torch.zeros_like(module.params)
    for view in module.named_views(counts).values():
        view += 1
    assert (counts == 1).all()
    with torch.no_grad():
        views["layers.1.weight"].zero_()
        views["layers.1.bias"].fill_(3)
    assert (module(rand(4, 3, device=place)) == 3).all()


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
@pytest.mark.parametrize(
    ("inputs", "depth", "biases"), [(3, 1, False), (16, 0, False), (5, 1, True)]
)
def test_export_to_plain_pytorch(name, inputs, depth, biases):
    network = mlp(4, depth, activation=name, output_activation=name, use_biases=biases)
    module, expected = make(None, network, inputs=inputs)
    stored, x = pickle.dumps(module.cpu().to_torch()), rand(9, inputs)
    assert b"smalt" not in stored
    assert error(pickle.loads(stored)(x), expected(x.double(), module.params.double())) < 2e-5


@pytest.mark.parametrize(
    ("spelling", "name"), [("linear", "None"), ("NONE", "None"), ("leaky_relu", "LeakyReLU")]
)
def test_export_takes_every_spelling(spelling, name):
    module, _ = make(None, mlp(4, 1, activation=spelling, output_activation=spelling))
    expected = make(None, mlp(4, 1, activation=name, output_activation=name))[1]
    x, params = rand(9, 3), module.cpu().params.double()
    assert error(module.to_torch()(x), expected(x.double(), params)) < 2e-5


def test_the_native_handle(place):
    module, _ = make()
    handle = module.native_tcnn_module
    expected = reference.Network(3, 16, module.encoding_config, module.network_config)
    assert (handle.n_input_dims(), handle.n_output_dims()) == (3, 16)
    assert (handle.n_params(), handle.name()) == (expected.n_params, "NetworkWithInputEncoding")
    leaves = [rand(9, 3), module.params.detach().cpu(), rand(9, 16), rand(9, 3, seed=1)]
    x, params, upstream, cotangent = (t.double().requires_grad_() for t in leaves)
    y = expected(x, params)
    first = torch.autograd.grad(y, (x, params), upstream, create_graph=True)
    second = torch.autograd.grad(first[0], (upstream, params, x), cotangent)

    x, params, upstream, cotangent = (t.to(place).requires_grad_() for t in leaves)
    context, output = handle.fwd(x, params)
    actual = [output, *handle.bwd(context, x, params, output, upstream)]
    actual += handle.bwd_bwd_input(context, x, params, cotangent, upstream)
    for pair in zip(actual, (y, *first, *second), strict=True):
        assert error(*pair) < 2e-5


def test_the_cache_folder_is_a_setting(tmp_path):
    environment = dict(os.environ)
    with smalt.settings.override(cache_dir=tmp_path / "before"):
        tcnn.modules.rtc_set_cache_dir(tmp_path)
        assert smalt.settings.cache_dir == str(tmp_path)
    assert os.environ == environment


def test_free_temporary_memory(place):
    def cached():
        if place == "cpu":
            return _core.memory_stats(_core.find_device(place)).cached
        return torch.cuda.memory_reserved()

    squares(make()[0], rand(100_000, 3, device=place)).backward()
    before = cached()
    tcnn.free_temporary_memory()
    assert cached() < before

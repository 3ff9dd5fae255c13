"""First, second and third derivatives of every component against float64 autograd."""

import numpy as np
import pytest
import torch

from networks import reference
from networks.support import IDENTITY, TOLERANCE, NativeModule, error, grid, mlp, uniform

pytestmark = pytest.mark.usefixtures("variant")

SMOOTH = {"interpolation": "Smoothstep"}


def composite(*nested, **keys):
    return {"otype": "Composite", "nested": list(nested)} | keys


def part(encoding, dims, begin=None):
    placed = {} if begin is None else {"dims_to_encode_begin": begin}
    return encoding | {"n_dims_to_encode": dims} | placed


FREQUENCY = {"otype": "Frequency", "n_frequencies": 3}
HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}

WRAPPING = {"base_resolution": 16, "per_level_scale": 64.0, "log2_hashmap_size": 17}
LISTED = {"otype": "HashGrid", "level_resolutions": [[3, 4, 2], 5, [40, 1, 9], [6, 30, 17]]}
LISTED |= {"log2_hashmap_size": 9}
EMPTY = {"otype": "Empty"}

ENCODINGS = {
    "identity": (3, {"otype": "Identity", "scale": -2.0, "offset": 0.5}),
    "frequency": (2, {"otype": "Frequency"}),
    "triangle": (2, {"otype": "TriangleWave", "n_frequencies": 5}),
    "blob": (2, {"otype": "OneBlob", "n_bins": 64}),
    "blob_of_two": (2, {"otype": "OneBlob", "n_bins": 2}),
    "harmonics": (3, {"otype": "SphericalHarmonics", "degree": 8}),
    "nrc": (9, {"otype": "NRC", "n_frequencies": 3}),
    "grid": (3, grid()),
    "smooth_grid": (3, grid(**SMOOTH)),
    "nearest_grid": (2, grid(interpolation="Nearest")),
    "dense_1d": (1, grid(otype="DenseGrid", n_features_per_level=4, **SMOOTH)),
    "tiled_4d": (4, grid(2, otype="TiledGrid", base_resolution=3, n_features_per_level=1)),
    "grid_7d": (7, grid(2, base_resolution=2, n_features_per_level=8)),
    "fine_tiled": (2, grid(3, otype="TiledGrid", base_resolution=7, per_level_scale=100.0)),
    "old_hash": (2, grid(3, indexing="1.x", **WRAPPING)),
    "old_tiled": (3, grid(4, otype="TiledGrid", indexing="1.x")),
    "listed": (3, LISTED | SMOOTH | {"input_bounds": [[-1, -0.5, 0.1], [1.5, 2, 0.9]]}),
    "listed_tiles": (3, LISTED | {"otype": "TiledGrid", "input_bounds": [-0.25, 1.25]}),
    **{name: (3, grid(hash=name)) for name in ("Prime", "ReversedPrime", "BaseConvert", "Rng")},
    "joined": (8, composite(part(IDENTITY, 1), part(grid(2, **SMOOTH), 2), part(HARMONICS, 3))),
    "overlapping": (3, composite(part(FREQUENCY, 2, 1), part(EMPTY, 1, 0), part(HARMONICS, 3, 0))),
    "sum": (3, composite(part(FREQUENCY, 1), grid(3, **SMOOTH), reduction="Sum")),
    "product": (4, composite(part(grid(3), 2), part(FREQUENCY, 1), grid(3), reduction="Product")),
    "nested": (5, composite(part(IDENTITY, 1), composite(part(HARMONICS, 3), grid(2)))),
}  # fmt: skip


def check_derivatives(
    device, inputs, outputs, encoding, network, precision="float32", moves_params=True
):
    max_level = encoding.get("nested", [encoding])[-1].get("max_level")
    module = NativeModule(device, inputs, outputs, encoding, network, precision, max_level)
    expected = reference.Network(inputs, outputs, encoding, network, precision)
    assert module.native.n_params == expected.n_params
    rows, tolerance = 37, TOLERANCE[precision]

    def draw(seed):
        return uniform(rows, inputs, seed=seed), uniform(expected.n_params, seed=seed) - 0.5

    x, params = draw(0)
    x = 1.5 * x - 0.25
    upstream = uniform(rows, expected.outputs, seed=9) - 0.5
    # The reference moves along each direction by a variable step, and differentiates by those.
    directions = [draw(1) if moves_params else (draw(1)[0], None), (draw(2)[0], None)]
    for order in range(3):
        leaves = [torch.from_numpy(a).double().requires_grad_() for a in (x, params, upstream)]
        total = (expected(*leaves[:2]) * leaves[2]).sum()
        for direction in directions[:order]:
            slopes = gradients(total, leaves)
            moves = [(s, d) for s, d in zip(slopes, direction, strict=False) if d is not None]
            total = sum((slope * torch.from_numpy(move)).sum() for slope, move in moves)
        dx, dp, y = gradients(total, leaves)
        actual = [*module.backward(x, params, upstream, directions[:order])]
        actual.append(module.forward(x, params, directions[:order]))
        errors = [error(*pair) for pair in zip(actual, (dx, dp, y), strict=True)]
        assert all(each < tolerance for each in errors), (order, errors)


def gradients(total, leaves):
    total = total + 0 * sum((leaf**3).sum() for leaf in leaves)  # Keeps every leaf in the graph.
    return torch.autograd.grad(total, leaves, create_graph=True)


@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings(name, device):
    inputs, encoding = ENCODINGS[name]
    check_derivatives(device, inputs, None, encoding, None)


@pytest.mark.parametrize("max_level", [0, 3])
def test_finer_levels_give_zeros(max_level, device):
    smooth = grid(max_level=max_level, **SMOOTH)
    check_derivatives(device, 3, None, smooth, None)
    two = composite(part(grid(2, max_level=max_level), 1), part(FREQUENCY, 1), smooth)
    check_derivatives(device, 4, 2, two, mlp(16, 1, activation="Softplus"))


@pytest.mark.parametrize("features", [4, 8])
def test_higher_derivatives_of_wide_entries(features, device):
    check_derivatives(device, 3, None, grid(3, n_features_per_level=features, **SMOOTH), None)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activations(name, device):
    network = mlp(8, 1, activation=name, output_activation=name, use_biases=True)
    for moves_params in (True, False):
        encoding = {"otype": "Identity", "scale": 0.5}
        check_derivatives(device, 3, 2, encoding, network, moves_params=moves_params)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", ["smooth_grid", "joined", "sum", "product", "identity"])
def test_encodings_into_a_network(name, precision, device):
    inputs, encoding = ENCODINGS[name]
    check_derivatives(device, inputs, 2, encoding, mlp(16, 2, activation="Softplus"), precision)


@pytest.mark.parametrize("keys", [{}, {"stochastic_interpolation": True}])
@pytest.mark.parametrize("deterministic", [False, True])
def test_table_gradient_along_rays(keys, deterministic, device):
    """Neighbouring rows share cells, which a GPU's kernel merges."""
    module = NativeModule(device, 3, None, grid(**keys), None, "float32")
    expected = reference.Network(3, None, grid(**keys), None)
    x = np.linspace(uniform(7, 3), uniform(7, 3, seed=1), 150, axis=1, dtype="f").reshape(-1, 3)
    params, upstream = uniform(expected.n_params), (uniform(len(x), 8) - 0.5) * np.float32(1e-20)
    leaf = torch.from_numpy(params).double().requires_grad_()
    expected(torch.from_numpy(x).double(), leaf).backward(torch.from_numpy(upstream).double())
    _, gradient = module.backward(x, params, upstream, deterministic=deterministic)
    assert error(gradient, leaf.grad) < TOLERANCE["float32"]
    if deterministic:
        again = module.backward(x, params, upstream, deterministic=True)[1]
        assert gradient.tobytes() == again.tobytes()


@pytest.mark.parametrize("kind", ["HashGrid", "DenseGrid", "TiledGrid"])
def test_wild_coordinates_stay_in_bounds(kind, device):
    module = NativeModule(device, 2, None, grid(otype=kind), None, "float32")
    expected = reference.Network(2, None, grid(otype=kind), None)
    x = np.float32([[-7.3, 1e4], [1e12, -1e30], [3e8, 0.5], [np.nan, 0], [np.inf, -np.inf]])
    params = uniform(expected.n_params)
    y = module.forward(x, params)
    assert error(y[:3], expected(torch.from_numpy(x[:3]).double(), torch.from_numpy(params))) < 1e-6
    assert np.isnan(y[3:]).all()
    for deterministic in (False, True):
        _, gradient = module.backward(x, params, np.ones_like(y), deterministic=deterministic)
        assert not np.isfinite(gradient).all()


@pytest.mark.parametrize("features", [1, 2, 4, 8])
@pytest.mark.parametrize("dims", [2, 3, 4])
def test_grids_over_several_blocks_of_rows(dims, features, device):
    encoding = grid(3, n_features_per_level=features, base_resolution=3, **SMOOTH)
    module = NativeModule(device, dims, None, encoding, None, "float32")
    expected = reference.Network(dims, None, encoding, None)
    x, params = 3 * uniform(150, dims) - 1, uniform(expected.n_params) - 0.5
    upstream = uniform(len(x), expected.outputs, seed=1) - 0.5
    leaves = [torch.from_numpy(values).double().requires_grad_() for values in (x, params)]
    y = expected(*leaves)
    wanted = y, *torch.autograd.grad(y, leaves, torch.from_numpy(upstream).double())
    actual = module.forward(x, params), *module.backward(x, params, upstream)
    errors = [error(*pair) for pair in zip(actual, wanted, strict=True)]
    assert all(each < TOLERANCE["float32"] for each in errors), errors

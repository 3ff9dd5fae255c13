"""A module's `max_level`, through autograd, tracers and checkpoints."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from networks.support import error
from smalt import tcnn
from tcnn.support import SMOOTH_GRID, SMOOTH_MLP, check_loss, eikonal, make, rand, squares
from tcnn.test_tracers import needs_export

pytestmark = pytest.mark.usefixtures("place")


def reference_at(levels):
    return make(SMOOTH_GRID | ({} if levels is None else {"max_level": levels}))[1]


def test_a_backward_pass_has_the_levels_of_its_forward_pass():
    module = make()[0]

    def call(x):
        module.max_level = 2
        y = module(x)
        module.max_level = 3
        return y

    check_loss(module, reference_at(2), eikonal, rand(9, 3), call=call)


def test_a_compiled_module_follows_it_without_compiling():
    module, graphs = make()[0], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for levels in (1, 0, 3, None):
        module.max_level = levels
        check_loss(module, reference_at(levels), squares, rand(9, 3), call=compiled)
    assert len(graphs) == 2  # With a limit, and without.


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, _: torch.fx.symbolic_trace(torch.nn.Sequential(module)),
        pytest.param(
            lambda module, x: torch.export.export(module, (x,)).module(), marks=needs_export
        ),
        lambda module, _: lambda x: module.native_tcnn_module.fwd(x, module.params)[1][:, :2],
    ],
)
def test_tracers_and_the_handle_see_it(trace, place):
    module, x = make()[0], rand(9, 3, device=place)
    module.max_level = 2
    assert torch.equal(trace(module, x)(x), module(x))


def test_checkpoints_keep_it(place):
    module, other, x = make()[0], make()[0], rand(9, 3, device=place)
    unlimited = module.state_dict()
    module.max_level = 2
    other.load_state_dict(module.state_dict())
    for each in (other, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert each.max_level == 2
        assert torch.equal(each(x), module(x))
    other.load_state_dict(unlimited)
    assert (other.max_level, list(other.state_dict())) == (None, ["params"])


def test_format_3_still_loads():
    """Each file holds `make(grid(2))` at one level, and the pickle its outputs too."""
    folder = Path(__file__).parent
    module, y = pickle.loads((folder / "format3.pickle").read_bytes())
    fresh = tcnn.NetworkWithInputEncoding(3, 2, module.encoding_config, SMOOTH_MLP, dtype=y.dtype)
    fresh.load_state_dict(torch.load(folder / "format3.pt", weights_only=True))
    for each in (module, fresh.cpu()):
        assert each.max_level == 1
        assert error(each(rand(9, 3)), y) < 1e-6


def test_it_is_checked():
    with pytest.raises(ValueError, match="max_level is -1"):
        make()[0].max_level = -1
    with pytest.raises(ValueError, match="max_level is 2, but the encoding has no grid"):
        make(None)[0].max_level = 2

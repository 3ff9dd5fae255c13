"""A tracer gives a graph that is right on new inputs, or an error that names `to_torch()`."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from networks.support import error
from tcnn.support import check_loss, eikonal, make, rand, slope, squares

pytestmark = pytest.mark.usefixtures("place")

needs_export = pytest.mark.skipif(torch.__version__ < "2.6", reason="it was a prototype then")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="TorchScript was removed")


def saved_trace(module, x):
    torch.jit.save(torch.jit.trace(module, x), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(module, x, strict=False):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(module, (x,), dynamic_shapes=(rows,), strict=strict)


TRACERS = {
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "pre_dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
}
EXPORTERS = {
    "export": lambda module, x: exported(module, x).module(),
    "strict": lambda module, x: exported(module, x, strict=True).module(),
    "decomposed": lambda module, x: exported(module, x).run_decompositions().module(),
}


def check_graph(trace, place):
    module, expected = make({"otype": "TiledGrid", "n_levels": 3, "base_resolution": 4})
    graph = trace(module, rand(5, 3, device=place))
    module._parameters["params"] = next(graph.parameters())  # Some tracers copy it.
    module.params.data.mul_(0.9)
    for loss in (squares, eikonal):
        check_loss(module, expected, loss, rand(9, 3, seed=1), 1e-4, call=graph)


@pytest.mark.quick
@needs_jit
def test_a_saved_torchscript_trace_is_right(place):
    check_graph(saved_trace, place)


@pytest.mark.quick
@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_graph_is_right(name, place):
    check_graph(TRACERS[name], place)


@needs_export
@pytest.mark.parametrize("name", EXPORTERS)
def test_an_exported_graph_is_right(name, place):
    check_graph(EXPORTERS[name], place)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_derivatives(mode, place):
    module, expected = make()

    def normals(x, params):
        return slope(torch.func.functional_call(module, {"params": params}, (x,)), x)

    example = rand(9, 3, device=place).requires_grad_()
    graph = make_fx(normals, tracing_mode=mode)(example, module.params)
    x = rand(9, 3, seed=1, device=place).requires_grad_()
    exact_x, params = (t.detach().cpu().double().requires_grad_() for t in (x, module.params))
    found, exact = graph(x, module.params), slope(expected(exact_x, params), exact_x)
    assert error(found, exact) < 1e-4
    found.square().sum().backward()
    exact.square().sum().backward()
    assert error(module.params.grad, params.grad) < 1e-4


def test_fx_follows_the_parameters_under_a_constant_input(place):
    class Atlas(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.field, self.points = make()[0], rand(9, 3, device=place)

        def forward(self, gain):
            return gain * self.field(self.points)

    graph = torch.fx.symbolic_trace(atlas := Atlas())
    atlas.field.params.data.mul_(0.5)
    assert torch.equal(graph(2), atlas(2))


@needs_jit
def test_the_native_handle_is_traced(place):
    module, x = make()[0], rand(9, 3, device=place)
    handle, params = module.native_tcnn_module, module.params.detach()
    graph = torch.jit.trace(lambda *given: handle.fwd(*given)[1], (x / 2, params / 2))
    assert torch.equal(graph(x, params), handle.fwd(x, params)[1])


@needs_jit
def test_torchscript_refuses_what_it_cannot_hold():
    module, x = make()[0].cpu().requires_grad_(False), rand(5, 3).requires_grad_()
    with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
        torch.jit.script(torch.nn.Sequential(module))
    with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
        torch.jit.trace(lambda points: slope(module(points), points), x)


def onnx_by_torchscript(module, x):
    options = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(module, (x,), file := io.BytesIO(), input_names=["x"], **options)
    return file.getvalue()


@pytest.mark.quick
@pytest.mark.parametrize("traced_first", [False, pytest.param(True, marks=needs_jit)])
def test_the_torchscript_onnx_exporter_is_refused(traced_first, place):
    module, x = make()[0], rand(5, 3, device=place)
    with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
        onnx_by_torchscript(torch.jit.trace(module, x) if traced_first else module, x)


@needs_export
@pytest.mark.parametrize("exported_first", [False, True])
def test_the_dynamo_onnx_exporter_is_refused(exported_first, place):
    module, x = make()[0].eval(), rand(5, 3, device=place)
    with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
        torch.onnx.export(exported(module, x) if exported_first else module, (x,), dynamo=True)


def test_the_remedy_exports_to_onnx():
    from onnx.reference import ReferenceEvaluator

    (module, expected), x = make(None), rand(5, 3, seed=1)
    evaluator = ReferenceEvaluator(onnx_by_torchscript(module.cpu().to_torch(), rand(5, 3)))
    (y,) = evaluator.run(None, {"x": x.numpy()})
    assert error(y, expected(x.double(), module.params.double())) < 2e-5

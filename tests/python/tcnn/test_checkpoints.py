"""State dicts and pickles: Smalt's of each format, and tinycudann's."""

import copy
import io
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import smalt
from networks import reference
from networks.support import error, grid, mlp
from smalt import tcnn
from tcnn.support import check_loss, make, rand, squares

pytestmark = pytest.mark.filterwarnings("error:.*index this grid")

FOLDER = Path(__file__).parent
TILED = grid(otype="TiledGrid")  # The two rules index it differently.
OLD, NEW = TILED | {"indexing": "1.x"}, TILED | {"indexing": "2.0"}


def test_format_1_still_loads():
    """Each file holds what `make(grid(2))` gives."""
    module, expected = make(grid(2))
    wanted = module.params.detach().cpu().clone()
    module.params.data.zero_()
    module.load_state_dict(torch.load(FOLDER / "format1.pt", weights_only=True))
    for loaded in (module, pickle.loads((FOLDER / "format1.pickle").read_bytes())):
        assert torch.equal(loaded.params.cpu(), wanted)
        check_loss(loaded, expected, squares, rand(9, 3))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["format1_defaults.pickle", "format2.pickle"])
def test_pickles_give_the_outputs_that_they_gave(name):
    """Each holds modules of default types, with their outputs for `rand(9, 3)`."""
    for module, y in pickle.loads((FOLDER / name).read_bytes()):
        for each in (module, copy.deepcopy(module)):
            assert (each.n_input_dims, each(rand(9, 3)).dtype) == (3, y.dtype)
            assert error(each(rand(9, 3)), y) < torch.finfo(y.dtype).eps * 4


def test_a_state_dict_of_format_2_still_loads():
    """It is that of `make(OLD, None)`."""
    module = tcnn.Encoding(3, TILED)
    module.load_state_dict(torch.load(FOLDER / "format2.pt", weights_only=True))
    check_loss(module, make(OLD, None)[1], squares, rand(9, 3))


def test_a_newer_pickle_is_refused():
    module = make()[0]
    with pytest.raises(ValueError, match=r"format 4.*upgrade"):
        module.__setstate__(module.__getstate__() | {"_format": 4})


class Scaled(tcnn.Encoding):
    def __init__(self):
        super().__init__(3, TILED, output_dtype=torch.float16)
        self.scale, self.precision, self.shift = 3.0, "its own", nn.Parameter(torch.ones(1))
        self.n_input_dims = 2

    def forward(self, x):
        return self.scale * super().forward(nn.functional.pad(x, (0, 1)))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_subclass_keeps_its_attributes(clone, place):
    module, x = Scaled(), rand(9, 2, device=place)
    other = clone(module)
    assert (type(other), other.precision, other.shift.item()) == (Scaled, "its own", 1)
    assert vars(other).keys() == vars(module).keys()
    assert torch.equal(other(x), module(x))


def by_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def by_safetensors(state):
    from safetensors.torch import load, save

    return load(save(state))


def averaged(state):
    return {key: (0.3 * value.double() + 0.7 * value).float() for key, value in state.items()}


@pytest.mark.parametrize("carry", [by_torch_save, by_safetensors, averaged])
@pytest.mark.parametrize("config", [TILED, OLD, NEW], ids=["default", "1.x", "2.0"])
def test_a_checkpoint_brings_its_indexing(config, carry, place):
    saved, expected = make(config)
    loaded = make(TILED)[0]
    loaded.params.data.zero_()
    state = nn.ModuleDict({"inner": nn.Sequential(saved)}).state_dict()
    nn.ModuleDict({"inner": nn.Sequential(loaded)}).load_state_dict(carry(state), strict=True)
    check_loss(loaded, expected, squares, rand(9, 3))
    assert torch.equal(loaded.state_dict()["_extra_state"], state["inner.0._extra_state"])


def test_a_checkpoint_of_distributed_data_parallel(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        (saved, expected), loaded = make(OLD), make(TILED)[0]
        first, second = (nn.parallel.DistributedDataParallel(m.cpu()) for m in (saved, loaded))
        second.load_state_dict(first.state_dict())
        check_loss(loaded, expected, squares, rand(9, 3), call=second)
    finally:
        torch.distributed.destroy_process_group()


def test_each_grid_of_a_composite_has_its_own_record(place):
    def composite(*grids):
        return {"otype": "Composite", "nested": [each | {"n_dims_to_encode": 3} for each in grids]}

    saved, expected = make(composite(NEW, OLD), None, inputs=6)
    loaded = tcnn.Encoding(6, composite(TILED, TILED))
    loaded.load_state_dict(saved.state_dict())
    check_loss(loaded, expected, squares, rand(9, 6))


@pytest.mark.quick
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_against_the_config_is_refused_and_changes_nothing(strict):
    module, state = tcnn.Encoding(3, NEW), make(OLD, None)[0].state_dict()
    before = module.params.detach().clone()
    with pytest.raises(RuntimeError, match=r"indexing \['1.x'\].*given \['2.0'\]"):
        module.load_state_dict(state, strict)
    with pytest.raises(RuntimeError, match=r"records the grid indexing \[7.0\]"):
        module.load_state_dict(state | {"_extra_state": torch.tensor([7.0])}, strict)
    assert torch.equal(module.params, before)


def test_only_a_checkpoint_without_a_record_warns(monkeypatch):
    (module, expected), old = make(TILED, None), make(OLD, None)[0]
    foreign = {"params": old.params.detach()}
    module.load_state_dict(old.state_dict())
    with pytest.warns(RuntimeWarning, match="SMALT_GRID_INDEXING"):
        module.load_state_dict(foreign)
    check_loss(module, expected, squares, rand(9, 3))
    old.load_state_dict(foreign)

    monkeypatch.setenv("SMALT_GRID_INDEXING", "1.x")
    chosen = tcnn.Encoding(3, TILED)
    chosen.load_state_dict(foreign)
    assert chosen.state_dict()["_extra_state"].tolist() == [1]
    monkeypatch.delenv("SMALT_GRID_INDEXING")
    check_loss(chosen, reference.Network(3, None, OLD, None), squares, rand(9, 3))


def test_a_grid_that_both_rules_agree_on_has_tinycudanns_keys():
    for config in (grid(), grid(indexing="1.x")):
        assert list(tcnn.Encoding(3, config).state_dict()) == ["params"]


def test_a_subclass_keeps_its_extra_state():
    class Counted(tcnn.Encoding):
        def get_extra_state(self):
            return {"count": 5}

        def set_extra_state(self, state):
            self.count = state["count"]

    module = Counted(3, grid())
    module.load_state_dict(module.state_dict())
    assert module.count == 5


def test_a_checkpoint_with_snapped_resolutions():
    config = {"otype": "HashGrid", "per_level_scale": np.exp(np.log(512 / 16) / 15)}
    checkpoint = {"params": torch.ones(10_492_048)}
    module = tcnn.Encoding(3, config)
    assert len(module.params) == 10_523_376
    with pytest.raises(RuntimeError, match='add "snap_resolutions": true'):
        module.load_state_dict(checkpoint)
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        module.load_state_dict({"params": torch.ones(5)})
    assert "snap" not in str(caught.value)
    module = tcnn.Encoding(3, config | {"snap_resolutions": True})
    module.load_state_dict(checkpoint)
    assert error(module(rand(4, 3, device=module.params.device)), torch.ones(4, 32)) < 1e-3


def saved_by_tinycudann(bindings, *parts):
    """`torch.save` of a Sequential of stand-ins with that library's names and attributes."""
    with pytest.MonkeyPatch.context() as patch:

        def stand_in(path, name, *bases, **members):
            for each in (path, path.partition(".")[0]):
                patch.setitem(sys.modules, each, sys.modules.get(each) or types.ModuleType(each))
            kind = type(name, bases, {"__module__": path, **members})
            setattr(sys.modules[path], name, kind)
            return kind()

        model = nn.Sequential()
        for name, params, attributes in parts:
            model.append(module := stand_in("tinycudann.modules", name, nn.Module))
            module.params = nn.Parameter(params.detach().cpu())
            vars(module).update(attributes, seed=1337, loss_scale=128.0, dtype=torch.float16)
        model[0].precision = stand_in(bindings, "Precision", __getstate__=lambda self: 1)
        model.chosen_precision = model[0].precision
        torch.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize(
    "bindings",
    ["tinycudann_bindings._120_C", "tinycudann_bindings_75._C", "tinycudann_bindings._C"],
)
def test_a_whole_model_that_tinycudann_pickled(bindings, float16, request):
    config, network, x = grid(), mlp(16, 1), rand(9, 3)
    (encoding, first), (head, second) = make(config, None), make(None, network, inputs=8)
    file = saved_by_tinycudann(
        bindings,
        ("Encoding", encoding.params, {"n_input_dims": 3, "encoding_config": config}),
        (
            "Network",
            head.params,
            {"n_input_dims": 8, "n_output_dims": 2, "network_config": network},
        ),
    )
    request.getfixturevalue("patched")
    with smalt.settings.override(tcnn_float16=float16):
        model = torch.load(file, weights_only=False)
    table, weights = (params.double() for params in model.parameters())
    assert model.chosen_precision == tcnn.modules._C.Precision.Fp16
    assert (
        model(x).dtype == model[0].precision.dtype == (torch.float16 if float16 else torch.float32)
    )
    assert error(model(x), second(first(x.double(), table), weights)) < (2e-3 if float16 else 2e-5)

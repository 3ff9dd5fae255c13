"""Configs as people write them, and the errors for those that are wrong."""

import json
import os
import re

import numpy as np
import pytest

import smalt
from networks.support import NativeModule, config, grid, mlp, uniform

TEXT = json.dumps(config(mlp(16, 1), grid()), indent=2)


def cpu_model(settings, inputs=2, outputs=3, **options):
    return smalt.Model(inputs, outputs, settings, "cpu", **options)


def test_defaults_are_tiny_cuda_nn_s():
    resolved = cpu_model({}).config
    assert resolved["encoding"] == {"otype": "OneBlob", "n_bins": 16}
    assert (resolved["network"]["n_neurons"], resolved["network"]["n_hidden_layers"]) == (128, 5)
    assert (resolved["loss"]["otype"], resolved["optimizer"]["otype"]) == ("RelativeL2", "Adam")


def test_swiftnet_brings_tiny_dpcpp_nn_s_defaults():
    model = cpu_model({"network": {"otype": "SwiftNetMLP", "batch_size": 8192}}, 64, 64)
    assert model.n_params == 3 * 64 * 64
    kinds = [model.config[part]["otype"] for part in ("encoding", "loss", "optimizer")]
    assert kinds == ["Identity", "RelativeL2", "SGD"]


@pytest.mark.filterwarnings("error")
def test_names_numbers_and_stray_keys_as_callers_give_them():
    network = mlp(np.int64(16), 1.0, activation="Leaky ReLU", output_activation="none")
    encoding = grid(otype="hashgrid", per_level_scale=np.float32(1.5), include_xyz=object())
    hints = {"otype": "sgd", "output_width": 64, "n_hidden_layers": 4, "learning_rate": 1}
    resolved = cpu_model(config(network, encoding, "l2", hints)).config
    assert resolved["network"]["activation"] == "LeakyReLU"
    assert resolved["encoding"]["per_level_scale"] == 1.5
    assert resolved["optimizer"]["learning_rate"] == 1


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("\ufeff// \u0a22\n" + TEXT).encode("utf-16-be"),
        ("// caf\xe9\n" + TEXT).encode("latin-1"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace('"L2"', '"L2", /* a "brace", } */ "note": ",}" , // ]\n').encode(),
    ],
    ids=[
        "byte-order mark",
        "utf-16",
        "big-endian",
        "latin-1",
        "crlf",
        "comments and a trailing comma",
    ],
)
def test_files_as_people_save_them(saved, tmp_path):
    (tmp_path / "config.json").write_bytes(saved)
    assert cpu_model(tmp_path / "config.json").config == cpu_model(json.loads(TEXT)).config


def write_configs(folder, **files):
    for name, settings in files.items():
        path = folder / f"{name.replace('_', '/')}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"// {name}\n{json.dumps(settings)}", "utf-16")


@pytest.mark.filterwarnings("error")
def test_a_parent_is_relative_to_its_own_file(tmp_path):
    optimizer = {"otype": "Ema", "decay": 0.95, "nested": {"learning_rate": 0.5, "beta1": 0.25}}
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    write_configs(
        folder,
        common_base=config(mlp(16, 1), grid(), "Huber", optimizer) | {"rgb_network": mlp()},
        common_small={"parent": "base.json", "encoding": {"n_levels": 2}, "loss": None},
        mine_child={"parent": "../common/small.json", "optimizer": {"nested": {"beta1": 0}}},
    )
    optimizer["nested"]["beta1"] = 0
    expected = cpu_model(config(mlp(16, 1), grid(2), "RelativeL2", optimizer)).config
    assert cpu_model(folder / "mine/child.json").config == expected
    assert cpu_model({"parent": folder / "mine/child.json"}).config == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": {"parent": "b.json"}, "b": {"parent": "./a.json"}}, "which makes a cycle"),
        ({"a": {"parent": "b.json"}}, r"cannot read '.*b.json', the parent of '.*a.json': No such"),
        ({"a": {"parent": 3}}, "is 3; give the path"),
        ({"a": {"parent": "b.json"}, "b": []}, "must hold a JSON object"),
        ({"a" * n: {"parent": "a" * (n + 1) + ".json"} for n in range(1, 18)}, "more than 16"),
    ],
)
def test_bad_parents(files, message, tmp_path):
    write_configs(tmp_path, **files)
    with pytest.raises(ValueError, match=message):
        cpu_model(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("encoding", "network", "message"),
    [
        (config(), None, "encoding.encoding is .*a section of a whole config"),
        ({"network": mlp()}, None, "encoding.network is .*a section of a whole config"),
        (grid(), config() | {"otype": "MLP"}, "network.network is .*a section of a whole config"),
        ({"n_neurons": 16}, {"n_bins": 4}, "n_neurons is 16; it belongs in the network's config"),
    ],
)
def test_a_module_refuses_a_config_in_the_wrong_place(encoding, network, message):
    with pytest.raises(ValueError, match=message):
        NativeModule("cpu", 2, network and 3, encoding, network, "float32")


@pytest.mark.filterwarnings("error")
def test_a_program_s_own_keys_are_not_taken_for_misplaced_ones():
    network = mlp(16, 1, optimizer={"lr": 1}, learning_rate=1)
    settings = config(network, optimizer={"n_hidden_layers": 1}) | {"n_neurons": 8, "map": grid()}
    assert cpu_model(settings).config == cpu_model(config(mlp(16, 1))).config
    assert NativeModule("cpu", 2, 3, None, network, "float32").native.n_params == 512


@pytest.mark.parametrize("typo", ["n_nuerons", "N_Neurons", "nneurons"])
def test_a_likely_typo_is_warned_of(typo):
    with pytest.warns(RuntimeWarning, match=f"network.{typo} is ignored; did you mean n_neurons"):
        assert cpu_model({"network": {typo: 16}}).config["network"]["n_neurons"] == 128


def test_the_resolved_config_builds_the_same_model():
    nested = [
        {"otype": "DenseGrid", "n_features": 6, "base_resolution": 3, "n_dims_to_encode": 1},
        {"otype": "NRC"},
    ]
    model = cpu_model(config(encoding={"otype": "Composite", "nested": nested}), 10)
    twin = cpu_model(model.config, 10)
    assert twin.config == model.config
    assert np.array_equal(twin(uniform(5, 10)), model(uniform(5, 10)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"loss": }', "not valid JSON: parse error at line 1, column 10"),
        ('{"a":' + "[" * 100_000, "nested more than 64 deep"),
        ("missing.json", "cannot read the config 'missing.json'"),
        ({"network": "big"}, 'network is "big"; give an object'),
        ({"network": {"otype": "CNN"}}, 'network.otype is "CNN"; choose from FullyFusedMLP,'),
        ({"loss": {"otype": 2}}, "loss.otype is 2; choose from L2, RelativeL2,"),
        ({"network": {"activation": "GELU"}}, 'activation is "GELU"; choose from None, ReLU,'),
        ({"network": {"n_neurons": 64.5}}, "network.n_neurons is 64.5; give a whole number"),
        ({"network": {"n_hidden_layers": -1}}, "n_hidden_layers is -1; give a whole number from 0"),
        ({"encoding": {"n_bins": 12}}, "encoding.n_bins is 12; give a power of two"),
        ({"encoding": grid(n_features_per_level=3)}, "is 3; choose from 1, 2, 4, 8"),
        ({"encoding": grid(n_features=8)}, "n_features is 8; give either it or n_levels"),
        ({"encoding": grid(128, per_level_scale=9)}, "per_level_scale is 9; level 19 would"),
        ({"encoding": grid(16, otype="DenseGrid", base_resolution=10**6)}, "parameters; the limit"),
        ({"encoding": {"otype": "SphericalHarmonics"}}, "it takes 3 input dimensions, not 2"),
        ({"encoding": {"otype": "Composite", "nested": [{}, {}]}}, "nested[1].n_dims_to_encode is"),
        ({"optimizer": {"learning_rate": float("nan")}}, 'optimizer.learning_rate is "nan"'),
        ({"optimizer": {"beta1": 1}}, "beta1 is 1; give a number that is at least 0 and below 1"),
        ({"optimizer": {"otype": "Shampoo"}}, "Shampoo is not implemented"),
        ({"parent": "base.json"}, "there is no file for that to be relative to"),
        ({"network": {"parent": "base.json"}}, 'network.parent is "base.json"; a parent is read'),
        (grid(), 'otype is "HashGrid"; that is one section of a config'),
        ({"n_neurons": 16}, 'n_neurons is 16; put it under "network"'),
        ({"network": mlp(), "learning_rate": 1}, 'learning_rate is 1; put it under "optimizer"'),
        ({"model": config()}, 'a model reads only "encoding", "network",'),
        ({"network": mlp(encoding=grid())}, "that is a section of a whole config"),
        ({"optimizer": {"otype": "EMA", "nested": config()}}, "optimizer.nested.encoding is"),
        ({"optimizer": {"otype": "EMA", "learning_rate": 1}}, 'it belongs in "nested"'),
        ({"optimizer": {"decay": 0.9, "nested": {}}}, 'add an "otype" beside it'),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_configs(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        cpu_model(settings)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((0, 1, {}), ValueError, "n_input_dims is 0"),
        ((1, 2.5, {}), TypeError, "n_output_dims is 2.5"),
        ((1, 1, [1]), TypeError, "config is [1]"),
        ((1, 1, {}, "tpu"), ValueError, "unknown device 'tpu'; choose from auto, cpu"),
        ((1, 1, {}, "cuda:99"), (ValueError, RuntimeError), "'cuda:99'"),
        ((1, 1, {}, "cpu", "fp8"), ValueError, "'fp8'; choose from auto, float16, bfloat16"),
        ((1, 1, {}, "cpu", "auto", -1), ValueError, "seed is -1"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        smalt.Model(*arguments)

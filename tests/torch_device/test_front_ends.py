"""smalt.tcnn, KMeans and custom operators on smalt tensors."""

import runpy

import numpy as np
import sklearn.cluster
import torch

import smalt.tcnn as tcnn
import smalt.torch
from smalt.sklearn import KMeans
from support import EXAMPLES, assert_matches, run_python, values


def test_a_tcnn_module(device):
    def work(x):
        grid = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6, "base_resolution": 3}
        network = {"n_neurons": 16, "n_hidden_layers": 1}
        module = tcnn.NetworkWithInputEncoding(2, 3, grid, network, dtype=torch.float32).to(
            x.device
        )
        y = module(x)
        return y, torch.autograd.grad(y.sum(), module.params, retain_graph=True)

    with smalt.use_device("cpu"):
        assert_matches(work, device, torch.rand(20, 2, requires_grad=True))


def test_kmeans_on_a_stream(device):
    x = torch.randn(60, 3)
    expected = sklearn.cluster.KMeans(4, init=x[:4].numpy()).fit(x.numpy())
    with torch.smalt.Stream(device):
        ours = x.to(device) * 1
        labels = KMeans(4, init=x[:4].numpy()).fit(ours).predict(ours)
        assert labels.device == ours.device
        np.testing.assert_array_equal(labels.cpu(), expected.labels_)


def test_the_tutorial_operators():
    x = torch.ones(10).smalt()
    smalt.load_kernel(EXAMPLES / "vincr.hpp")(x)
    assert x.tolist() == [2] * 10
    vvadd = runpy.run_path(str(EXAMPLES / "vvadd.py"))["vvadd"]
    assert_matches(vvadd, "smalt:0", values(5, 3).T, values(3, 5))


def test_the_tutorial_is_traced_on_a_small_emulator():
    variables = {"SMALT_DEVICE": "emu", "SMALT_EMU_TILES": "2x2", "SMALT_TRACE": "1"}
    result = run_python(EXAMPLES / "on_the_device.py", **variables)
    assert result.stdout == f"{[3.0] * 10}\n{[4.0] * 10} {[1.0] * 10}\n"
    for name in ("tensor::Map", "Vincr", "Vvadd", "2x2"):
        assert name.lower() in result.stderr.lower()

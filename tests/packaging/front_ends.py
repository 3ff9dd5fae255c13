"""Uses each front end of an installed Smalt once."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np
import sklearn.cluster
import torch

import smalt
import smalt.tcnn as tcnn
import smalt.torch
from smalt.sklearn import KMeans

assert Path(smalt.__file__).is_relative_to(sys.prefix), smalt.__file__
x = np.random.default_rng(0).random((2000, 3))

model = smalt.Model(3, 3, {"loss": {"otype": "L2"}})
losses = [float(model.train_step(x, x)) for _ in range(30)]
assert losses[-1] < losses[0] / 2

expected = sklearn.cluster.KMeans(5, random_state=0).fit_predict(x)
for rows in (x, da.from_array(x, (700, 3))):
    assert np.array_equal(np.asarray(KMeans(5, random_state=0).fit_predict(rows)), expected)

network = tcnn.Network(3, 1, {"n_neurons": 16, "n_hidden_layers": 1}, dtype=torch.float32)
points = torch.rand(100, 3, device=network.params.device)
torch.testing.assert_close(network(points), network.to_torch()(points), rtol=1e-4, atol=1e-5)


a = torch.rand(8, 8)
torch.testing.assert_close((a.to("smalt") @ a.to("smalt")).cpu(), a @ a)

total = np.empty(4, np.float32)
ones = np.ones_like(total)
smalt.load_kernel(Path(smalt.__file__).with_name("_bench") / "add.hpp")(ones, ones, total)
assert (total == 2).all()

print(f"Every front end works on {model.device}, from {smalt.__path__[0]}")

"""Shapes, strides and configs that Hypothesis chooses, the same ones on every run."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

import smalt
from kmeans.support import assert_exact, assert_same_fit, least_budget, sized
from networks.support import check_model, config, error, grid, mlp, uniform
from smalt.sklearn import KMeans

seeded = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)


@st.composite
def layouts(draw):
    """A function that gives an array's values with other strides and another alignment."""
    order = draw(st.sampled_from("CF"))
    steps = [draw(st.sampled_from([1, 1, 2, 3, -1])) for _ in range(2)]
    margin = draw(st.integers(0, 3))

    def arrange(array):
        shape = [size * abs(step) + margin for size, step in zip(array.shape, steps, strict=True)]
        view = np.full(shape, np.nan, array.dtype, order)[margin:, margin:][
            :: steps[0], :: steps[1]
        ]
        view[...] = array
        return view

    return arrange


SMOOTH = st.sampled_from(["None", "Sigmoid", "Tanh", "SiLU", "Softplus", "Squareplus"])
NETWORKS = st.builds(
    mlp, st.integers(1, 70), st.integers(0, 3), activation=SMOOTH, output_activation=SMOOTH
)
ENCODINGS = st.one_of(
    st.just({"otype": "Identity"}),
    st.fixed_dictionaries({"otype": st.just("OneBlob"), "n_bins": st.sampled_from([2, 4, 8])}),
    st.fixed_dictionaries({"otype": st.just("Frequency"), "n_frequencies": st.integers(1, 3)}),
    st.builds(
        grid,
        st.integers(1, 3),
        otype=st.sampled_from(["HashGrid", "TiledGrid"]),
        n_features_per_level=st.sampled_from([1, 2, 4, 8]),
        interpolation=st.sampled_from(["Nearest", "Linear", "Smoothstep"]),
    ),
)


@seeded
@given(st.integers(1, 4), st.integers(1, 20), st.integers(1, 300), NETWORKS, ENCODINGS)
def test_any_model_matches_the_reference(device, inputs, outputs, rows, network, encoding):
    rows = sized(device, rows, rows % 5 + 1)
    check_model(inputs, outputs, config(network, encoding), device, "float32", rows)


@seeded
@given(st.integers(1, 40), st.integers(1, 20), st.integers(1, 200), layouts(), layouts())
def test_a_model_ignores_strides(device, inputs, outputs, rows, arrange_x, arrange_y):
    rows = sized(device, rows, rows % 5 + 1)
    model = smalt.Model(inputs, outputs, config(mlp(16, 1)), device, "float32")
    x, y = uniform(rows, inputs), uniform(rows, outputs, seed=1)
    assert error(model(arrange_x(x)), model(x)) < 1e-6
    assert error(model.gradients(arrange_x(x), arrange_y(y)), model.gradients(x, y)) < 1e-6


@pytest.mark.float64
@seeded
@given(
    st.integers(1, 1500),
    st.sampled_from([1, 2, 7, 17, 40]),
    st.integers(1, 20),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([3, 1000]),
    st.integers(-40, 40),
    layouts(),
)
def test_kmeans_is_exact_with_any_strides_and_ignores_chunks(
    device, rows, columns, clusters, dtype, levels, exponent, arrange
):
    """Few levels make ties and empty clusters."""
    rows, columns, clusters = sized(
        device, (rows, columns, clusters), (rows // 3 + 1, columns % 4 + 1, clusters % 4 + 1)
    )
    X = np.ldexp(np.random.default_rng(rows).integers(levels, size=(rows, columns)), exponent)
    X = X.astype(dtype)

    def fit(values):
        return KMeans(min(clusters, rows), init=X[:clusters], tol=0, max_iter=3).fit(values)

    with smalt.use_device(device), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        expected, strided = fit(X), arrange(X)
        assert_exact(X, expected.cluster_centers_, expected.labels_)
        with mock.patch.dict(os.environ, SMALT_KMEANS_MEMORY=str(least_budget(lambda: fit(X)))):
            found = fit(X)
        assert_same_fit(found, expected)
        found = fit(strided)
        assert_exact(X, found.cluster_centers_, found.labels_)

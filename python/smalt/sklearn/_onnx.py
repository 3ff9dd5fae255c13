"""A fitted estimator as an ONNX graph. Only skl2onnx's calls import this module.

ONNX has no operator for direct differences, so the graph uses norms and a product. Those cancel far
from the origin, so it works in float64, and measures from the centres' median.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from smalt._core import Metric
from smalt.sklearn._inputs import centres_array, metric_of


def declare_shapes(operator: Any) -> None:
    rows = operator.inputs[0].get_first_dimension()
    labels, distances = operator.outputs
    labels.type.shape = [rows]
    distances.type.shape = [rows, len(operator.raw_operator.cluster_centers_)]


def convert(scope: Any, operator: Any, container: Any) -> None:
    def node(kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Adds an operator, whose inputs are names or constants, and returns its output's name."""
        output = output or scope.get_unique_variable_name(kind)
        names = [given if isinstance(given, str) else constant(given) for given in inputs]
        container.add_node(
            kind, names, output, name=scope.get_unique_operator_name(kind), **attributes
        )
        return output

    def constant(values: Any) -> str:
        array, name = np.asarray(values), str(scope.get_unique_variable_name("constant"))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        container.add_initializer(name, kind, array.shape, array.ravel())
        return name

    estimator = operator.raw_operator
    centres = centres_array(estimator.cluster_centers_, "cluster_centers_").astype(np.float64)
    rows = node("Cast", operator.inputs[0].full_name, to=TensorProto.DOUBLE)
    ones = np.ones((centres.shape[1], 1))

    def squared_lengths(matrix: str) -> str:
        return node("MatMul", node("Mul", matrix, matrix), ones)

    has_direction = None
    if metric_of(estimator) == Metric.cosine:
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        lengths = node("Sqrt", squared_lengths(rows))
        has_direction = node("Sign", lengths)
        rows = node("Div", rows, node("Add", lengths, node("Sub", 1.0, has_direction)))

    origin = np.median(centres, axis=0)
    centres -= origin
    rows = node("Sub", rows, origin)
    scores = node("Add", node("MatMul", rows, -2 * centres.T), (centres**2).sum(axis=1))
    squares = node("Abs", node("Add", scores, squared_lengths(rows)))
    if has_direction is not None:  # For a row of zeros all centres tie, and the first wins.
        scores = node("Mul", scores, has_direction)

    labels, distances = operator.outputs
    node("ArgMin", scores, output=labels.full_name, axis=1, keepdims=0)
    kind = distances.type.to_onnx_type().tensor_type.elem_type
    node("Cast", node("Sqrt", squares), output=distances.full_name, to=kind)

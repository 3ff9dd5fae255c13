"""Operators that PyTorch itself knows how to make from others."""

from functools import partial

from torch._decomp import decomposition_table

from smalt.torch._operators.registry import call, find, implements

_NAMES = """
    _prelu_kernel _prelu_kernel_backward aminmax
    binary_cross_entropy_backward channel_shuffle col2im
    count_nonzero.dim_IntList elu elu_backward glu glu_backward hardshrink hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward huber_loss huber_loss_backward im2col
    isin.Tensor_Scalar isneginf isposinf linalg_cross
    log_sigmoid_backward log_sigmoid_forward logaddexp2 logit mish mish_backward
    mse_loss mse_loss_backward mvlgamma nan_to_num nansum pixel_shuffle pixel_unshuffle
    renorm roll rsub.Tensor smooth_l1_loss softplus softplus_backward
    softshrink special_entr special_log_ndtr trace unfold_backward
"""

for _name in _NAMES.split():
    _operator = find(_name)
    if _operator in decomposition_table:  # A later PyTorch may drop one, which then falls back.
        _decomposition = partial(call, decomposition_table[_operator], _operator)
        implements(_name)(lambda *values, bound=_decomposition: bound(values))

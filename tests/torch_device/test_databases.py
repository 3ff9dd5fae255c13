"""PyTorch's own databases of modules and optimizers, on the device and on the CPU."""

import copy
import warnings

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map

from opinfo import assert_close, placed
from support import assert_same_layout, gradients_of

MODULES = {info.name: info for info in module_db}
# These draw as they train. The OpInfo entries of their functions compare distributions.
RANDOM_IN_TRAINING = ("RReLU", "Dropout")


def spread(names, every):
    """Each `every`th runs by default."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (k % every > 0))
        for k, name in enumerate(names)
    ]


def run_module(module, inputs, device):
    module = copy.deepcopy(module).to(device, torch.float32)
    args, kwargs = tree_map(lambda value: placed(value, device), (inputs.args, inputs.kwargs))
    torch.default_generator.manual_seed(0)
    outputs = module(*args, **kwargs)
    gradients = gradients_of(outputs, (args, kwargs, list(module.parameters())))
    return tree_leaves(outputs), [*gradients, *module.buffers()]


@pytest.mark.parametrize("name", spread(MODULES, 6))
def test_the_module_matches(name, request):
    info, compared = MODULES[name], 0
    warnings.simplefilter("ignore")
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        samples = info.module_inputs_func(info, "cpu", torch.float32, True, training=training)
        samples = [sample for sample in samples if sample.forward_input is not None]
        for sample in samples[:: 1 if request.config.option.slow else max(len(samples) // 2, 1)]:
            module = info.module_cls(
                *sample.constructor_input.args, **sample.constructor_input.kwargs
            )
            module.train(training and not any(word in name for word in RANDOM_IN_TRAINING))
            for part in module.modules():
                if isinstance(part, torch.nn.Dropout):
                    part.p = 0
                elif hasattr(part, "dropout") and isinstance(part.dropout, float):
                    part.dropout = 0.0
            if info.is_lazy:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
            ours, theirs = (
                run_module(module, sample.forward_input, place) for place in ("smalt", "cpu")
            )
            for one, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
                assert_close(one, other, torch.float32)
            for one, other in zip(ours[0], theirs[0], strict=True):
                if isinstance(other, torch.Tensor):
                    assert_same_layout(one, other)
            compared += 1
    assert compared


def run_optimizer(info, options, device):
    torch.default_generator.manual_seed(0)
    parameters = [torch.randn(4, n).to(device).requires_grad_() for n in (3, 5)]
    options = {
        k: v.to(device) if k == "lr" and torch.is_tensor(v) and options.get("fused") else v
        for k, v in options.items()
    }
    optimizer = info.optim_cls(parameters, **options)

    def closure():
        optimizer.zero_grad()
        loss = sum((parameter - 1).square().sum() for parameter in parameters)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return parameters


DENSE = {info.name: info for info in optim_db if not info.only_supports_sparse_grads}


@pytest.mark.parametrize("name", spread(DENSE, 3))
def test_the_optimizer_matches(name):
    info = DENSE[name]
    ways = [{}] + [{way: True} for way in info.supported_impls if way != "differentiable"]
    for sample in info.optim_inputs_func(device="cpu"):
        expected = run_optimizer(info, sample.kwargs, "cpu")
        for way in ways:
            if (
                way
                and any(torch.is_tensor(v) for v in tree_leaves(sample.kwargs))
                and "foreach" in way
            ):
                continue  # PyTorch refuses that on any device.
            found = run_optimizer(info, sample.kwargs | way, "smalt")
            # Muon orthogonalises in bfloat16.
            for ours, theirs in zip(found, expected, strict=True):
                assert_close(ours, theirs, torch.bfloat16 if name == "Muon" else torch.float32)

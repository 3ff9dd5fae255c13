"""Compares the smalt device with PyTorch's CPU over PyTorch's own OpInfo database.

Run it as a script for the whole sweep; --record rewrites the list of entries that the tests hold
the device to, and the coverage table in the docs.
"""

import argparse
import itertools
import json
import os
import re
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import smalt.torch
from support import gradients_of, moved

RECORD = Path(__file__).with_name("coverage.json")
DOCS = Path(__file__).parents[2] / "docs" / "pytorch-device.md"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64}
ENTRIES = {entry.full_name: entry for entry in op_db}

# Relative and absolute. The CPU rounds bfloat16 at other steps than we do.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# The first pattern that matches a name gives its row in the table.
FAMILIES = {
    "Random and uninitialised": r"rand|empty|dropout|bernoulli|multinomial|^(log_)?normal|uniform"
    r"|cauchy|exponential|geometric|rrelu|fractional|lowrank",
    "FFT, complex and sparse": r"fft|stft|complex|polar|^c(float|double|half)|sparse|jiterator",
    "Linear algebra": r"^linalg|cholesky|^lu|qr|svd|pinv|triangular|logdet|matrix_exp",
    "Special functions": r"^special|gamma|^i0|erf",
    "Convolution": r"conv|functional.(un)?fold",
    "Pooling and upsampling": r"pool|interpolate|upsample|grid_sampl",
    "Normalisation, softmax and attention": r"_norm|softm|attention",
    "Embeddings and losses": r"embedding|loss|entropy|kl_div",
    "Products": r"mm|mv$|matmul|dot$|einsum|inner|outer|linear|kron|addr",
    "Scans and sorting": r"cum|sort|topk|kthvalue|median|mode|quantile|unique|bucketize",
    "Indexing, gather and scatter": r"index|gather|scatter|take|put|select|getitem|nonzero|where",
    "Reductions": r"sum|mean|prod|^(masked.)?(a|arg|amin)?(max|min)(\.red|$)|var|std|norm|any|all",
    "Elementwise, views and others": "",
}


def placed(value, device, keep_indices=False, copies=None):
    if (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and not (keep_indices and value.dtype == torch.int64)
    ):
        if value.layout != torch.strided:
            return value.detach().to(device).requires_grad_(value.requires_grad)
        return moved(value, device, copies)
    names_a_device = isinstance(value, str | torch.device) and re.match("cpu|cuda", str(value))
    return device if names_a_device else value


def results_of(entry, sample, device):
    # This one operator wants its indices on the CPU.
    keep = entry.name == "tensor_split"
    first = tree_map(lambda value: placed(value, device), sample.input)
    rest = tree_map(lambda value: placed(value, device, keep), (sample.args, sample.kwargs))
    outputs = entry(first, *rest[0], **rest[1])
    gradients = gradients_of(sample.output_process_fn_grad(outputs), (first, rest))
    return [*tree_leaves(outputs), *gradients]


def in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def assert_close(ours, theirs, dtype):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs or (ours != ours and theirs != theirs)
        return
    exact = not (theirs.is_floating_point() or theirs.is_complex())
    tolerance = 0 if exact else max(TOLERANCE.get(kind, 0) for kind in (dtype, theirs.dtype))
    torch.testing.assert_close(ours.cpu(), theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def compare(entry, sample, dtype, device):
    if "attention" in entry.name:
        sample.kwargs |= {"dropout_p": 0} if "dropout_p" in sample.kwargs else {"training": False}
    try:
        expected = results_of(entry, sample, "cpu")
    except (RuntimeError, TypeError, AssertionError):
        return False  # The CPU does not take this sample either.
    for at, (ours, theirs) in enumerate(
        zip(results_of(entry, sample, device), expected, strict=True)
    ):
        try:
            assert_close(ours, theirs, dtype)
        except AssertionError:  # noqa: PERF203
            if not (dtype.is_floating_point and isinstance(theirs, torch.Tensor)):
                raise
            # The rounding error may be the CPU's.
            precise = results_of(entry, sample.transform(in_float64), "cpu")[at]
            assert_close(ours, precise.to(theirs.dtype), dtype)
    return True


def check(name, dtype, device="smalt", limit=None):
    """Raises unless the entry matches on its samples, or on `limit` that are spread over them."""
    entry = ENTRIES[name]
    assert "empty" not in name, "uninitialised memory can match only by chance"
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = list(entry.sample_inputs("cpu", dtype, requires_grad=differentiable))
        step = max(len(samples) // limit, 1) if limit else 1
        compared = 0
        for sample in itertools.islice(samples, step // 2, None, step):
            compared += compare(entry, sample, dtype, device)
            # A view's arguments describe the storage as it is.
            if "as_strided" not in name and not any(
                getattr(x, "layout", torch.strided) != torch.strided
                for x in tree_leaves((sample.input, sample.args))
            ):
                compared += compare(entry, sample.noncontiguous(), dtype, device)
        assert compared, "no sample runs on the CPU"


def error_of(entry, sample, device):
    copies, keep = {}, entry.name == "tensor_split"
    first = tree_map(lambda value: placed(value, device, False, copies), sample.input)
    rest = tree_map(lambda value: placed(value, device, keep, copies), (sample.args, sample.kwargs))
    try:
        entry(first, *rest[0], **rest[1])
    except Exception as error:
        return error
    return None


def check_errors(name, device="smalt"):
    """Raises unless the device refuses the entry's bad inputs with the CPU's types of error."""
    entry = ENTRIES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # `error_inputs` itself inspects the stack for each case, which is slow.
        for case in entry.error_inputs_func(entry, "cpu"):
            if theirs := error_of(entry, case.sample_input, "cpu"):
                ours = error_of(entry, case.sample_input, device)
                assert isinstance(ours, type(theirs)), f"{ours!r}, but the CPU raises {theirs!r}"


def matches(name, label, limit):
    try:
        check(name, DTYPES[label], limit=limit)
    except Exception as error:
        print(f"{label} {name}: {' '.join(str(error).split())[:230]}", flush=True)
        return False
    return True


def names_for(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


def table(matching):
    rows = {family: [] for family in [*reversed(FAMILIES), "**All**"]}
    for label, dtype in DTYPES.items():
        members = {family: [] for family in rows} | {"**All**": names_for(dtype)}
        for name in names_for(dtype):
            members[next(f for f, pattern in FAMILIES.items() if re.search(pattern, name))].append(
                name
            )
        for family, names in members.items():
            rows[family].append(f"{len(set(names) & set(matching[label]))} of {len(names)}")
    lines = [["OpInfo entries", *DTYPES], ["---"] * (len(DTYPES) + 1)]
    lines += [[family, *cells] for family, cells in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only entries whose names match")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--limit", type=int, help="samples for each entry; default: all")
    parser.add_argument("--part", default="0/1", help="I/N: every Nth entry, from the Ith")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    os.environ["SMALT_STRICT"] = "1"
    first, parts = map(int, options.part.split("/"))
    matching = {}
    for label in options.dtype or DTYPES:
        names = [name for name in names_for(DTYPES[label]) if re.search(options.pattern, name)]
        matching[label] = [n for n in names[first::parts] if matches(n, label, options.limit)]
        hardware = smalt.torch.get_device_properties().name
        print(f"{label} on {hardware}: {len(matching[label])} of {len(names[first::parts])} match")
    if options.record:
        RECORD.write_text(
            json.dumps({k: " ".join(v) for k, v in matching.items()}, indent=0) + "\n"
        )
        text = re.sub(r"\| OpInfo entries.*\n(\|.*\n)*", table(matching), DOCS.read_text())
        DOCS.write_text(text)


if __name__ == "__main__":
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        main()

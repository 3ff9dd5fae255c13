"""Compares the smalt device with PyTorch's CPU over PyTorch's own OpInfo database.

Run it as a script for the whole sweep; --record rewrites the list of entries that the tests hold
the device to, and the coverage table in the docs.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map

import smalt.torch
from support import assert_same_layout, gradients_of, moved

RECORD = Path(__file__).with_name("coverage.json")
DOCS = Path(__file__).parents[2] / "docs" / "pytorch-device.md"
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "complex64": torch.complex64,
}
ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}

# Relative and absolute. The CPU rounds bfloat16 at other steps than we do.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE |= {torch.complex128: 1e-7, torch.complex64: 1e-4, torch.complex32: 4e-3}

RANDOM = (
    r"^rand|dropout|bernoulli|multinomial|^(log_)?normal|uniform|cauchy|exponential|geometric|rrelu"
    r"|fractional"
)
# Their factors have any sign or phase, so each sample says what to make of them.
NOT_UNIQUE = r"svd$|lowrank|eigh?$"
DRAWS = 32

# The first pattern that matches a name gives its row in the table.
FAMILIES = {
    "Random and uninitialised": RANDOM + "|empty",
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


def in_order(values, *vectors):
    """The eigenvalues of a general matrix may come in any order."""
    host = values.detach().cpu()
    order = (host.real + 0.1 * host.imag).argsort().to(values.device)
    return values.take_along_dim(order, -1), *(
        v.take_along_dim(order[..., None, :], -1) for v in vectors
    )


def results_of(entry, sample, device, seed=0):
    """The outputs, and the values to compare: what is certain of those, and the gradients."""
    # This one operator wants its indices on the CPU.
    keep = entry.name == "tensor_split"
    first = tree_map(lambda value: placed(value, device), sample.input)
    rest = tree_map(lambda value: placed(value, device, keep), (sample.args, sample.kwargs))
    if entry.is_factory_function:  # Some samples name no device.
        rest[1]["device"] = device
    torch.default_generator.manual_seed(seed if device == "cpu" else 0)
    smalt.torch.manual_seed_all(seed)
    outputs = certain = entry(first, *rest[0], **rest[1])
    if "empty" in entry.name:  # All that its memory can show is that it holds what is put there.
        certain = outputs.detach().fill_(1)
    elif entry.name in ("linalg.eig", "linalg.eigvals"):
        certain = in_order(*tree_leaves(outputs))
    processed = sample.output_process_fn_grad(certain)
    gradients = gradients_of(processed, (first, rest))
    certain = processed if re.search(NOT_UNIQUE, entry.name) else certain
    return tree_leaves(outputs), [*tree_leaves(certain), *gradients]


def in_float64(value):
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        wide = value.detach().to(torch.promote_types(value.dtype, torch.float64))
        return wide.requires_grad_(value.requires_grad)
    return value


def with_channels_last(value):
    if isinstance(value, torch.Tensor) and value.dim() in (4, 5):
        turned = value.detach().movedim(1, -1).contiguous().movedim(-1, 1)
        return turned.requires_grad_(value.requires_grad)
    return value


def assert_close(ours, theirs, dtype):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs or (ours != ours and theirs != theirs)
        return
    exact = not (theirs.is_floating_point() or theirs.is_complex())
    tolerance = 0 if exact else max(TOLERANCE.get(kind, 0) for kind in (dtype, theirs.dtype))
    torch.testing.assert_close(ours.cpu(), theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_distribution(ours, theirs, dtype):
    """Of two lists of draws of a tensor, whose elements may depend on each other.

    Each element is ranked among all its draws, which makes any distribution uniform. A draw's
    mean rank, their spread and their likeness to their neighbours' must then agree between the two
    lists, by Welch's test.
    """
    draws = torch.stack([draw.detach().cpu().flatten() for draw in (*ours, *theirs)])
    draws = torch.view_as_real(draws.cdouble()).flatten(1) if draws.is_complex() else draws.double()
    draws = draws[:, :256]
    gaps = draws[:, None] - draws
    ranks = (gaps.sign() * (gaps.abs() > TOLERANCE.get(dtype, 0) * (1 + draws.abs()))).mean(1)
    assert torch.equal(*(half.isnan().any(0) for half in draws.chunk(2))), "NaNs differ"
    ranks = ranks.nan_to_num()
    for name, terms in [
        ("mean", ranks),
        ("spread", ranks**2),
        ("dependence", ranks * ranks.roll(1, 1)),
    ]:
        one, other = terms.sum(1).chunk(2)
        error = ((one.var() + other.var()) / len(one)).sqrt()
        assert abs(one.mean() - other.mean()) <= 5.5 * error + 1e-9, f"the draws' {name} differs"


def are_equal(ones, others):
    return all(
        one is other
        or torch.equal(*(x.detach().cpu().to(torch.cdouble).nan_to_num() for x in (one, other)))
        for one, other in zip(ones, others, strict=True)
    )


def compare_draws(entry, sample, dtype, device):
    """Says whether the sample is random, and if so raises unless it is as random on the device."""

    def draws(place, seeds):
        return [results_of(entry, sample, place, seed)[1] for seed in seeds]

    theirs = draws("cpu", range(DRAWS))
    if all(are_equal(theirs[0], draw) for draw in theirs[1:]):
        return False
    ours = draws(device, range(DRAWS))
    assert are_equal(ours[1], draws(device, [1])[0]), "a seed does not repeat its draws"
    for one, other in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        assert (one[0] is None) == (other[0] is None)
        if other[0] is not None and other[0].numel():
            assert_same_distribution(one, other, dtype)
    return True


def compare(entry, sample, dtype, device):
    if "attention" in entry.name:
        sample.kwargs |= {"dropout_p": 0} if "dropout_p" in sample.kwargs else {"training": False}
    try:
        expected_outputs, expected = results_of(entry, sample, "cpu")
    except (RuntimeError, TypeError, AssertionError):
        return False  # The CPU does not take this sample either.
    outputs, found = results_of(entry, sample, device)
    if not (re.search(RANDOM, entry.name) and compare_draws(entry, sample, dtype, device)):
        for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            try:
                assert_close(ours, theirs, dtype)
            except AssertionError:  # noqa: PERF203
                if dtype not in TOLERANCE or not isinstance(theirs, torch.Tensor):
                    raise
                # The rounding error may be the CPU's.
                precise = results_of(entry, sample.transform(in_float64), "cpu")[1][at]
                assert_close(ours, precise.to(theirs.dtype), dtype)
    for ours, theirs in zip(outputs, expected_outputs, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.device.type == "smalt", "the result is not on the device"
            assert_same_layout(ours, theirs)
    return True


def layouts_of(name, sample):
    """The sample, and its values with other strides."""
    yield sample
    leaves = [x for x in tree_leaves((sample.input, sample.args)) if isinstance(x, torch.Tensor)]
    # A view's arguments describe the storage as it is.
    if leaves and "as_strided" not in name and all(x.layout == torch.strided for x in leaves):
        yield sample.noncontiguous()
        if leaves[0].dim() in (4, 5):
            yield sample.transform(with_channels_last)


def check(name, dtype, device="smalt", limit=None):
    """Raises unless the entry matches on its samples, or on `limit` that are spread over them."""
    entry = ENTRIES[name]
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    # The database would give every call of a random entry the same seed.
    unseeded = mock.patch.object(
        common_methods_invocations,
        "wrapper_set_seed",
        lambda op, *args, **kwargs: op(*args, **kwargs),
    )
    with warnings.catch_warnings(), unseeded:
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        # `sample_inputs` itself inspects the stack and seeds every device for each sample.
        samples = list(entry.sample_inputs_func(entry, "cpu", dtype, differentiable))
        step = max(len(samples) // limit, 1) if limit else 1
        compared = sum(
            compare(entry, variant, dtype, device)
            for sample in itertools.islice(samples, step // 2, None, step)
            for variant in layouts_of(name, sample)
        )
        assert compared, "no sample runs on the CPU"


def error_of(entry, sample, device):
    copies, keep = {}, entry.name == "tensor_split"
    first = tree_map(lambda value: placed(value, device, False, copies), sample.input)
    rest = tree_map(lambda value: placed(value, device, keep, copies), (sample.args, sample.kwargs))
    try:
        entry(first, *rest[0], **rest[1])
        smalt.torch.synchronize()  # A GPU raises a bad value by the next wait.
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
        print(f"{label} {name}: {' '.join(repr(error).split())[:230]}", flush=True)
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


def sweep(options):
    first, parts = map(int, options.part.split("/"))
    cases = [
        (label, name) for label in options.dtype or DTYPES for name in names_for(DTYPES[label])
    ]
    chosen = [(label, name) for label, name in cases if re.search(options.pattern, name)]
    if options.jobs == 1:
        return chosen, [
            case for case in chosen[first::parts] if matches(case[1], case[0], options.limit)
        ]
    command = [sys.executable, *sys.argv, "--jobs=1"]
    workers = [
        subprocess.Popen(
            [*command, f"--part={k}/{options.jobs}"], stdout=subprocess.PIPE, text=True
        )
        for k in range(options.jobs)
    ]
    matching = set()
    for worker in workers:
        *failures, last = worker.communicate()[0].splitlines()
        print(*failures, sep="\n", end="\n" * bool(failures))
        matching |= set(map(tuple, json.loads(last)))
    return chosen, [case for case in chosen if case in matching]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only entries whose names match")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--limit", type=int, help="samples for each entry; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="processes to share the entries")
    parser.add_argument("--part", default="0/1", help=argparse.SUPPRESS)
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    os.environ["SMALT_STRICT"] = "1"
    chosen, passed = sweep(options)
    if options.part != "0/1":
        print(json.dumps(passed))
        return
    matching = {
        label: [name for kind, name in passed if kind == label] for label in options.dtype or DTYPES
    }
    for label, names in matching.items():
        total = sum(kind == label for kind, _ in chosen)
        print(
            f"{label} on {smalt.torch.get_device_properties().name}: {len(names)} of {total} match"
        )
    if options.record:
        record(matching)


def record(matching):
    RECORD.write_text(json.dumps({k: " ".join(v) for k, v in matching.items()}, indent=0) + "\n")
    DOCS.write_text(re.sub(r"\| OpInfo entries.*\n(\|.*\n)*", table(matching), DOCS.read_text()))


if __name__ == "__main__":
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        main()

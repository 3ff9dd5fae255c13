"""The OpInfo entries that the whole sweep found to match, and every bad input."""

import json

import pytest
import torch
import torch.nn.functional as F

import opinfo

MATCHING = {label: names.split() for label, names in json.loads(opinfo.RECORD.read_text()).items()}
# By default, one sample of each float32 entry runs, and of every eighth in the other types.
CASES = [
    pytest.param(label, name, marks=[pytest.mark.slow] * (label != "float32" and k % 8 > 0))
    for label, names in MATCHING.items()
    for k, name in enumerate(names)
]


@pytest.mark.parametrize(("label", "name"), CASES)
def test_the_entry_still_matches(label, name, request):
    opinfo.check(name, opinfo.DTYPES[label], limit=None if request.config.option.slow else 1)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.normal_(), lambda x: x.normal_(0.3)),
        (lambda x: x.normal_(), lambda x: x.normal_(0, 1.3)),
        (lambda x: x.normal_(), lambda x: x[0, 0].normal_().expand_as(x)),
        (lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.5) * 1.01),
        (lambda x: F.dropout1d(x, 0.5), lambda x: F.dropout(x, 0.5)),
    ],
)
def test_the_comparison_of_draws_tells_distributions_apart(right, wrong):
    def draws(draw):
        return [draw(torch.ones(16, 16)) for _ in range(opinfo.DRAWS)]

    opinfo.assert_same_distribution(draws(right), draws(right), torch.float32)
    with pytest.raises(AssertionError, match="differs"):
        opinfo.assert_same_distribution(draws(wrong), draws(right), torch.float32)


@pytest.mark.quick
def test_bad_inputs_raise_what_the_cpu_raises(monkeypatch):
    monkeypatch.delenv("SMALT_STRICT")  # Its refusals would pass for the operators' own.
    names = [name for name, entry in opinfo.ENTRIES.items() if entry.error_inputs_func]
    assert len(names) > 200
    wrong = {}
    for name in names:
        try:
            opinfo.check_errors(name)
        except AssertionError as error:  # noqa: PERF203
            wrong[name] = str(error)
    assert not wrong


def test_the_docs_show_the_record():
    assert len(MATCHING["float32"]) >= 620
    assert opinfo.table(MATCHING) in opinfo.DOCS.read_text()

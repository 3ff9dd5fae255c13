"""A few samples of each OpInfo entry that the whole sweep found to match, and every bad input."""

import json

import pytest

import opinfo

MATCHING = {label: names.split() for label, names in json.loads(opinfo.RECORD.read_text()).items()}


@pytest.mark.parametrize(("label", "name"), [(k, name) for k in MATCHING for name in MATCHING[k]])
def test_the_entry_still_matches(label, name):
    opinfo.check(name, opinfo.DTYPES[label], limit=3 if label == "float32" else 1)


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
    assert len(MATCHING["float32"]) >= 500
    assert opinfo.table(MATCHING) in opinfo.DOCS.read_text()

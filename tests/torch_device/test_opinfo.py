"""A few samples of each OpInfo entry that the whole sweep found to match."""

import json

import pytest

import opinfo

MATCHING = {label: names.split() for label, names in json.loads(opinfo.RECORD.read_text()).items()}


@pytest.mark.parametrize(("label", "name"), [(k, name) for k in MATCHING for name in MATCHING[k]])
def test_the_entry_still_matches(label, name):
    opinfo.check(name, opinfo.DTYPES[label], limit=3 if label == "float32" else 1)


def test_the_docs_show_the_record():
    assert len(MATCHING["float32"]) >= 500
    assert opinfo.table(MATCHING) in opinfo.DOCS.read_text()

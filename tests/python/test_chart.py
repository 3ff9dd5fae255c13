"""docs/draw_chart.py shows what the reports say."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

chart = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "docs" / "draw_chart.py"))


def row(workload, seconds, peers=(), recorded=(), size=""):
    names = {"workload": workload, "task": "train", "size": size}
    return names | {"seconds": seconds, "peers": dict(peers), "recorded": dict(recorded)}


def report(path, device, *rows):
    path.write_text(json.dumps({"device": {"description": device}, "results": rows}))
    return str(path)


ROWS = [
    row("a", 2, {"slow": 80}, {"quick": 8}),
    row("alone", 1),
    row("b", 4, {"rival": 2}, size="batch 4, float32"),
    row("b", 4, {"rival": 6}, {"old": 7}, size="batch 4, bfloat16"),
]


def test_a_bar_runs_from_one_to_the_speed_up_over_the_fastest_peer():
    (axes,) = chart.draw([("chip", chart.bars_of(ROWS))]).axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["a train", "b train, float32", "b train, bfloat16"]
    ends = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in axes.patches]
    assert ends == [(1, 4), (1, 0.5), (1, 1.5)]
    recorded, lost, won = axes.patches
    assert [bar.get_facecolor()[3] for bar in (recorded, lost, won)] == [0, 1, 1]
    assert recorded.get_edgecolor() == won.get_edgecolor() != lost.get_edgecolor()


def test_reports_of_one_device_share_a_panel(tmp_path):
    files = [
        report(tmp_path / "1.json", "A GPU", ROWS[0]),
        report(tmp_path / "2.json", "A CPU", row("c", 1, {"other": 30})),
        report(tmp_path / "3.json", "A GPU", ROWS[2]),
    ]
    chart.main([*files, "-o", str(tmp_path / "chart.svg")])
    svg = ElementTree.parse(tmp_path / "chart.svg")
    texts = [" ".join(text.text.split()) for text in svg.iterfind(".//{*}text")]
    assert [text for text in texts if text.startswith("A ")] == ["A GPU", "A CPU"]
    figures = [text.replace("\N{MULTIPLICATION SIGN}", "x") for text in texts]
    assert [text for text in figures if "x " in text] == ["4.0x quick", "0.50x rival", "30x other"]


def test_unusable_reports_are_named(tmp_path):
    (tmp_path / "text.json").write_text("cpu: a table")
    for path, message in [
        (str(tmp_path / "text.json"), "text.json is not the output of"),
        (report(tmp_path / "alone.json", "A CPU", ROWS[1]), "no row on A CPU has a peer"),
    ]:
        with pytest.raises(SystemExit, match=message):
            chart.main([path, "-o", str(tmp_path / "chart.svg")])

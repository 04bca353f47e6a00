"""Results are written as JSON and read back by their dataclasses."""

import copy
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from conftest import ROOT
from tunable import RECIPE, SOURCE

from kbuild.base.errors import UsageError
from kbuild.base.results import INLINE, OPTIONAL, to_json
from kbuild.deliver.report.findings import Findings
from kbuild.hardware.target import Arch
from kbuild.measure.saved import read_results


@dataclass
class Inner:
    count: int


@dataclass
class Outer:
    inner: Inner | None = field(metadata=INLINE)
    nested: object
    extra: int | None = field(default=None, metadata=OPTIONAL)


def test_a_field_may_be_inlined_or_left_out():
    assert to_json(Outer(Inner(1), Inner(2), 0)) == {"count": 1, "nested": {"count": 2}, "extra": 0}
    assert to_json(Outer(None, None)) == {"nested": None}


def test_what_json_cannot_hold_is_written_as_text():
    values = (math.nan, -math.inf, Path("a/b"), Arch(90, "a"), 1.5, True)
    assert to_json(values) == ["nan", "-inf", "a/b", "sm_90a", 1.5, True]


def test_the_results_of_every_part_of_a_report_are_read_back_whole(box, simulated):
    box.kernel(SOURCE, RECIPE)
    assert box.run("tune", "k.toml").code == 0
    printed = box.json("report", "k.toml", "--sweep", 1)
    read = read_results(box.write("saved.json", printed.out)).results
    commands = [result["command"] for result in printed.results]
    assert set(commands) == {"compile", "verify", "bench", "tune"}
    assert [type(result).__name__ for result in read] == [f"{c.title()}Result" for c in commands]
    again = [{"command": c, **to_json(result)} for c, result in zip(commands, read, strict=True)]
    assert again == printed.results


def places(data):
    """Yield the keys that lead to each value within `data`."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield [key]
            yield from ([key, *rest] for rest in places(data[key]))


@pytest.mark.parametrize(
    "sample", ["bench-v1-cpu.json", "bench-v1-gpu.json", "bench-v1-sweep.json"]
)
def test_any_damaged_value_is_refused_by_name_or_does_no_harm(tmp_path, sample):
    original = json.loads((ROOT / "tests/formats" / sample).read_text())
    path, refusals = tmp_path / "saved.json", []
    for *parents, last in places(original):
        for value in (None, "text", -1, 10**400, [], {"a": []}):
            owner = document = copy.deepcopy(original)
            for key in parents:
                owner = owner[key]
            owner[last] = value
            path.write_text(json.dumps(document))
            try:
                Findings().add(read_results(path))
            except UsageError as error:
                refusals.append(error.message)
    assert all("saved.json" in message for message in refusals)
    assert any(message.endswith("is damaged: -1 is out of range") for message in refusals)
    assert any(message.endswith("is damaged: 'text' is not a number") for message in refusals)

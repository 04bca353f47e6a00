"""Measurements kept in the cache: a file for each card and case, and a line for each artifact."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, refuse_newer
from kbuild.base.files import replace_file
from kbuild.build.cache.store import Cache
from kbuild.measure.tune.space import Goal
from kbuild.measure.verify.verdicts import reference_files, short_digest
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value

FORMAT = 1


@dataclass(frozen=True)
class Record:
    key: str  # of the cubin, its launches, and what it was verified against
    choices: Mapping[str, Value]
    space: str  # a digest of the space whose budget paid for it
    status: str  # "timed", "dropped", "wrong", "fault" or "timeout"
    us: float | None = None
    reason: str = ""
    time_limit: float | None = None  # the --timeout that it ran into, if any


def standard_of(plan: Plan) -> str:
    """A digest of what a result is held to."""
    recipe = plan.config.recipe
    cases = list(map(describe, recipe.cases))
    return short_digest(recipe.reference, reference_files(recipe), recipe.tolerance, cases)


class Records:
    def __init__(self, cache: Cache, goal: Goal) -> None:
        name = short_digest(goal.target.name, describe(goal.variants), describe(goal.case))
        self._cache, self.path = cache, cache.tuning(goal.recipe.name) / f"{name}.jsonl"

    def read(self) -> dict[str, Record]:
        return {record.key: record for record in read_records(self.path)}

    def add(self, record: Record) -> None:
        # Starting with a newline parts it from a line that a killed run left unfinished.
        line = "\n" + json.dumps({"format": FORMAT, **asdict(record)})
        with self._cache.staging():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(line.encode())

    def keep_summary(self, summary: Mapping[str, Any]) -> None:
        """The whole of the last search, for `kbuild report`."""
        text = json.dumps({"format": FORMAT, **summary})
        with contextlib.suppress(CannotRun):
            replace_file(self.path.with_suffix(".json"), text.encode())


def read_records(path: Path) -> Iterator[Record]:
    """A line that is damaged only costs measuring again."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            fields = json.loads(line)
            refuse_newer(str(path), fields["format"], FORMAT)
            if fields.pop("format") == FORMAT and _is_sound(record := Record(**fields)):
                yield record


def _is_sound(record: Record) -> bool:
    kinds = (record.key, str), (record.choices, dict), (record.reason, str)
    is_timed = record.us is not None and 0 < record.us < math.inf
    return (
        all(isinstance(value, kind) for value, kind in kinds)
        and (record.time_limit or 0) >= 0
        and record.status in (("timed", "dropped") if is_timed else ("wrong", "fault", "timeout"))
        and is_timed == (record.us is not None)
    )


def read_summaries(cache: Cache, recipe: str) -> Iterator[dict[str, Any]]:
    for path in sorted(cache.tuning(recipe).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            summary = json.loads(path.read_bytes())
            refuse_newer(str(path), summary["format"], FORMAT)
            if summary.pop("format") == FORMAT and summary.pop("recipe") == recipe:
                yield summary

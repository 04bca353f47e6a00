"""Keep measurements in the cache: a file for each search, and a line for each measurement."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, refuse_newer
from kbuild.base.files import replace_file
from kbuild.build.cache.store import Cache
from kbuild.measure.verify.verdict_key import other_sources, reference_files
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Recipe

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """One measurement. The names of the fields are the keys of the stored JSON."""

    key: str  # a digest of the cubin, its launches, and what it was verified against
    choices: Mapping[str, Value]
    space: str  # a digest of the space whose budget the measurement counted against
    status: str  # "timed", "dropped", "passed" (a check), "wrong", "fault" or "timeout"
    us: float | None = None
    reason: str = ""
    time_limit: float | None = None  # the --timeout that it ran into, if any

    def timed_out_before(self, time_limit: float) -> bool:
        """Return whether it ran into a shorter limit than this one, and so deserves another try."""
        return 0 < (self.time_limit or 0) < time_limit


def verification_digest(recipe: Recipe) -> str:
    """Return a digest of what a candidate is verified against: references, tolerances and cases.

    Stored records are found by this digest, so the text that it hashes must never change.
    """
    references = ", ".join(
        f"{name!a}: Word(text={code.text!a})" for name, code in recipe.reference.items()
    )
    tolerances = ", ".join(
        f"{name!a}: Tolerance(rtol={tolerance.rtol!a}, atol={tolerance.atol!a})"
        for name, tolerance in recipe.tolerance.items()
    )
    cases = [describe(case) for case in recipe.cases]
    text = f"({{{references}}}, {reference_files(recipe)!a}, {{{tolerances}}}, {cases!a})"
    if others := [*map(describe, filter(None, [recipe.data])), *other_sources(recipe)]:
        text += ascii(others)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class Records:
    def __init__(self, cache: Cache, recipe: str, name: str) -> None:
        self._cache = cache
        self.path = cache.tuning(recipe) / f"{name}.jsonl"

    def read(self, is_fresh: bool) -> dict[str, Record]:
        """Return the records by key. A fresh run gets none, but still refuses a later format."""
        records = {record.key: record for record in read_records(self.path)}
        return {} if is_fresh else records

    def add(self, *records: Record) -> None:
        # The leading newline separates a record from a line that a killed run left unfinished.
        text = "".join("\n" + json.dumps({"format": FORMAT, **asdict(each)}) for each in records)
        with self._cache.staging():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(text.encode())

    def keep_summary(self, summary: Mapping[str, Any]) -> None:
        """Store the result of the latest search, which `kbuild report` draws."""
        text = json.dumps({"format": FORMAT, **summary})
        with contextlib.suppress(CannotRun):
            replace_file(self.path.with_suffix(".json"), text.encode())


def read_records(path: Path) -> Iterator[Record]:
    """Yield a file's records. A damaged line is skipped, so its candidate is measured again."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            fields = json.loads(line)
            refuse_newer(str(path), fields["format"], FORMAT)
            if fields.pop("format") == FORMAT:
                record = Record(**fields)
                if _is_valid(record):
                    yield record


def _is_valid(record: Record) -> bool:
    if record.us is None:
        status_fits = record.status in ("passed", "wrong", "fault", "timeout")
    else:
        status_fits = record.status in ("timed", "dropped") and 0 < record.us < math.inf
    return (
        status_fits
        and isinstance(record.key, str)
        and isinstance(record.choices, dict)
        and isinstance(record.reason, str)
        and (record.time_limit or 0) >= 0
    )


def read_summaries(cache: Cache, recipe: str) -> Iterator[dict[str, Any]]:
    for path in sorted(cache.tuning(recipe).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            summary = json.loads(path.read_bytes())
            refuse_newer(str(path), summary["format"], FORMAT)
            if summary.pop("format") == FORMAT and summary.pop("recipe") == recipe:
                yield summary

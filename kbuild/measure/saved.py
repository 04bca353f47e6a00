"""Reading the JSON that a command printed or saved back into typed results."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kbuild.base.errors import Location, UsageError, display_path, refuse_newer
from kbuild.base.files import read_text
from kbuild.base.from_json import from_json
from kbuild.base.results import INLINE, SCHEMA, Bindings, ErrorResult
from kbuild.build.compile import CompileResult
from kbuild.measure.bench.result import BenchResult, BenchSummary
from kbuild.measure.tune.result import TuneResult
from kbuild.measure.verify.result import VerifyResult
from kbuild.plan.config_id import ConfigId

SAVE_HINT = "write one with `kbuild bench --save FILE`"
_LONGEST_QUOTED_LINE = 200


@dataclass(frozen=True)
class OtherResult:
    """The keys that a result of any other command may have."""

    config: ConfigId = field(metadata=INLINE)
    status: str
    case: Bindings | None = None
    message: str = ""


AnyResult = CompileResult | VerifyResult | BenchResult | TuneResult | OtherResult


@dataclass(frozen=True)
class RunResults:
    """Everything that one run of a command found."""

    results: Sequence[AnyResult]
    errors: Sequence[ErrorResult]
    bench: BenchSummary


def read_results(path: Path) -> RunResults:
    document = read_document(path)
    with _naming_damage(display_path(path)):
        errors = document.get("errors", [])
        if not isinstance(errors, list):
            raise ValueError("`errors` is not a list")
        return RunResults(
            results=[_read_result(result) for result in document["results"]],
            errors=[from_json(ErrorResult, error) for error in errors],
            bench=from_json(BenchSummary, document),
        )


def read_search(recipe: str, summary: Mapping[str, object]) -> TuneResult:
    """Read the summary of a search that `kbuild tune` left in the cache."""
    implied: dict[str, object] = {"recipe": recipe, "params": {}, "arch": None, "status": "tuned"}
    with _naming_damage("a search in the cache"):
        return _read_tune_result({**implied, **summary})


def read_document(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, after checking that it is kbuild's and of a known schema."""
    text, name = read_text(path), display_path(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        where = Location(path, text, error.pos) if len(line) < _LONGEST_QUOTED_LINE else None
        raise UsageError(f"{name} is not JSON: {error.msg}", where, SAVE_HINT) from None
    except (RecursionError, ValueError):
        document = None
    if isinstance(document, dict):
        refuse_newer(name, document.get("schema"), SCHEMA)
        results = document.get("results")
        has_results = isinstance(results, list) and all(isinstance(r, dict) for r in results)
        if document.get("schema") == SCHEMA and has_results:
            return document
    raise UsageError(f"{name} does not hold kbuild's results", hint=SAVE_HINT)


def _read_result(data: dict[str, object]) -> AnyResult:
    """The JSON does not name its command, so a key that only one command writes decides."""
    if "seed" in data:
        return from_json(VerifyResult, data)
    if "cubin" in data:
        return from_json(CompileResult, data)
    if "winner" in data:
        return _read_tune_result(data)
    if "device" in data:
        return _read_bench_result(data)
    return from_json(OtherResult, data)


def _read_bench_result(data: dict[str, object]) -> BenchResult:
    result = from_json(BenchResult, data)
    if result.status == "measured":
        if result.device == "cuda" and result.gpu is None:
            raise ValueError("a result lacks 'median_us'")
        if result.device != "cuda" and (result.counts is None or result.gpu):
            raise ValueError("a result of the CPU device must have counts, and no time")
    return result


def _read_tune_result(data: dict[str, object]) -> TuneResult:
    result = from_json(TuneResult, data)
    search = result.search
    if search.winner and not any(candidate.best_us for candidate in search.candidates):
        raise ValueError("a search has a winner and no time")
    return result


@contextmanager
def _naming_damage(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{source} is damaged: {error}", hint="save it again") from None

"""Printing the gate's verdicts, and saving results for it."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, CheckFailed, UsageError, display_path
from kbuild.base.files import replace_file
from kbuild.cli.output import Report, echo
from kbuild.cli.printers.verify import INDENT
from kbuild.measure.bench.gate import INCONCLUSIVE, SLOWER, Comparison
from kbuild.measure.bench.revision import Revision
from kbuild.measure.bench.saved import Saved, refuse_newer_document
from kbuild.recipe.cases import describe

_NOT_COMPARED = "not compared"


@contextmanager
def open_baseline(file: Path | None, revision: str | None) -> Iterator[Saved | Revision | None]:
    if file and revision is not None:
        raise UsageError("give --against or --against-ref, not both")
    if revision is None:
        yield Saved(file) if file else None
        return
    with closing(Revision(revision)) as baseline:
        yield baseline


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    before = comparison.before
    return {
        **{key: getattr(comparison, key) for key in ("verdict", "reason", "ratio", "margin")},
        "before": before
        and {
            "median_us": before.timing and before.timing.median_us,
            "counts": before.counts or None,
            "resources": before.resources,
        },
    }


def _change(fields: dict[str, Any]) -> str:
    size = f"{fields['ratio'] - 1:+.1%} ± {fields['margin']:.1%}" if fields["ratio"] else ""
    return "; ".join(filter(None, (size, fields["reason"])))


def report_comparison(report: Report, name: str, comparison: Comparison) -> None:
    verdict, change = comparison.verdict, _change(comparison_json(comparison))
    report.say(f"{INDENT}{verdict or _NOT_COMPARED}{': ' * bool(change)}{change}")
    if verdict in (SLOWER, INCONCLUSIVE):
        kind = CheckFailed if verdict == SLOWER else CannotRun
        report.fail(kind(f"{name} is {verdict}: {change}"))


def _tally(results: list[dict[str, Any]]) -> str:
    verdicts = (r["comparison"]["verdict"] or _NOT_COMPARED for r in results if "comparison" in r)
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).items())


def conclude(report: Report, baseline: Saved | Revision) -> None:
    report.extra["against"] = baseline.name
    if tally := _tally(report.results):
        report.say(f"against {baseline.name}: {tally}")
    if tally and not any(r.get("comparison", {}).get("verdict") for r in report.results):
        report.fail(CannotRun(f"no case could be compared with {baseline.name}"))
    driver = report.extra["machine"]["driver"]
    if isinstance(baseline, Saved) and baseline.driver and driver and baseline.driver != driver:
        report.warn(f"{baseline.name} is from driver {baseline.driver}, and this is {driver}")


def save(report: Report, path: Path, against: Path | None) -> None:
    """A baseline is not replaced by a run that has nothing, or that failed against it."""
    is_baseline = against is not None and path.exists() and os.path.samefile(path, against)
    refuse_newer_document(path)
    if all(result["status"] != "measured" for result in report.results):
        report.warn(f"nothing was measured, so {display_path(path)} is not written")
    elif is_baseline and report.errors:
        report.warn(f"this run did not pass, so {display_path(path)} is left as it was")
    else:
        replace_file(path, f"{json.dumps(report.document(), indent=2)}\n".encode())


def _cell(text: object) -> str:
    """As entities, no character can end a cell, start markup, or mention someone."""
    line = " ".join(str(text).split())
    return re.sub(r"[\\`*\[\]<>|&@#~$]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"&#{ord(m[0])};", line)


def _amount(figures: dict[str, Any] | None) -> str:
    if figures and figures.get("median_us"):
        return f"{figures['median_us']:.2f} µs"
    if figures and (counts := figures.get("counts")):
        return f"{counts['instructions']:,} instructions, {counts['sectors']:,} sectors"
    return ""


def _row(result: dict[str, Any], is_gate: bool) -> list[str]:
    case = describe({**result["variants"], **(result.get("bench_case") or result["case"])})
    own = [*map(_cell, (result["recipe"], case, describe(result["params"])))]
    problem = _cell(result["message"].partition("\n")[0])
    if result["status"] != "measured":
        return [*own, *[""] * is_gate, "", problem, f"**{result['status']}**"]
    if not is_gate:
        peers = (
            f"{p['speedup']:.2f}x {p['name']}" for p in result.get("peers", ()) if "speedup" in p
        )
        return [*own, _amount(result), _cell(", ".join(peers)), "measured"]
    comparison = result["comparison"]
    verdict = comparison["verdict"] or _NOT_COMPARED
    shown = f"**{verdict}**" if verdict in (SLOWER, INCONCLUSIVE) else verdict
    return [*own, _amount(comparison["before"]), _amount(result), _cell(_change(comparison)), shown]


def print_markdown(report: Report) -> None:
    document = report.document()
    results, machine, against = document["results"], document["machine"], document.get("against")
    heads = ["Before", "Now", "Change", "Verdict"] if against else ["Result", "Speed-up", "Status"]
    rows = [["Recipe", "Case", "Params", *heads], ["---"] * (3 + len(heads))]
    rows += [_row(result, against is not None) for result in results]
    place = machine["name"] or "no device"
    place += f", driver {machine['driver']}" if machine["driver"] else ""
    place += " (counts, not times)" * (machine["device"] == "cpu")
    title = f"Against {against} on {place}: {_tally(results)}" if against else f"On {place}"
    throttled = {why for r in results for why in (r.get("clocks") or {}).get("throttled", ())}
    lines = [f"**{_cell(title.removesuffix(': '))}**", "", *(f"| {' | '.join(r)} |" for r in rows)]
    if throttled:
        lines += ["", f"The card was throttled: {', '.join(sorted(throttled))}."]
    if not document["ok"]:
        lines += ["", f"This run did not pass: {_cell(document['errors'][0]['message'])}"]
    report.extra["markdown"] = "\n".join(lines)
    if not report.as_json:
        echo(report.extra["markdown"])

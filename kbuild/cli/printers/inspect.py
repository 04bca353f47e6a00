"""Printing for `inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from kbuild.base.errors import UsageError, display_path, suggest
from kbuild.build.inspection.listing import beside_source, code_difference, ptx_code
from kbuild.build.inspection.subjects import InspectedArtifact
from kbuild.build.inspection.summary import KernelSummary, summarise
from kbuild.build.results import Build
from kbuild.build.toolchain.sass import CodeLine
from kbuild.cli.output import Report, status_of, table

Chosen = tuple[InspectedArtifact, dict[str, KernelSummary]]


def built_subjects(report: Report, builds: Sequence[Build]) -> Iterator[InspectedArtifact]:
    """Those that compiled. One that is over its budget is among them: that is when to look."""
    for build in builds:
        for warning in build.warnings:
            report.warn(warning)
        if built := build.built:
            if build.error:
                report.warn(f"{build.config.label}: {build.error.message.splitlines()[0]}")
            yield InspectedArtifact(build.config, built.entry.key, built.artifact, built.origin)
        elif build.error:
            report.fail(build.error)
            status = status_of(build.error, "", "failed")
            config, message = build.config, str(build.error)
            report.add(config.recipe, config, status, key=None, kernels=[], message=message)


def show(
    report: Report,
    subjects: Sequence[InspectedArtifact],
    part: str,
    languages: Sequence[str],
    diff: bool,
) -> None:
    names = [kernel.name for subject in subjects for kernel in subject.artifact.kernels]
    if names and not any(part in name for name in names):
        raise UsageError(f"no kernel's name contains `{part}`", hint=suggest(part, set(names)))
    chosen = [
        (s, {x.kernel.name: x for x in summarise(s.artifact, s.origin) if part in x.kernel.name})
        for s in subjects
    ]
    for subject, summaries in chosen:
        config = subject.config
        kernels = [_as_json(subject, summary, languages) for summary in summaries.values()]
        version = config.recipe.version
        report.add(config.recipe, config, "ok", version=version, key=subject.key, kernels=kernels)
        if summaries and not diff:
            report.say(_title(subject))
            for summary in summaries.values():
                _show_kernel(report, subject, summary, languages)
    if diff:
        _show_difference(report, chosen[0], chosen[1], languages)


def _title(subject: InspectedArtifact) -> str:
    return f"{subject.config.label}, version {subject.config.recipe.version}  {subject.key[:12]}"


def _code(subject: InspectedArtifact, summary: KernelSummary, language: str) -> Sequence[CodeLine]:
    is_sass = language == "sass"
    return summary.code if is_sass else ptx_code(subject.artifact.ptx, summary.kernel.symbol)


def _as_json(
    subject: InspectedArtifact, summary: KernelSummary, languages: Sequence[str]
) -> dict[str, object]:
    return {
        "name": summary.kernel.name,
        **summary.totals,
        **summary.widths,
        **summary.families,
        "local_memory": [
            {"file": cause.where.path, "line": cause.where.line, "reason": cause.reason}
            for cause in summary.local_memory
        ],
        **{
            name: list(map(asdict, beside_source(_code(subject, summary, name), subject.origin)))
            for name in languages
        },
    }


def _facts(summary: KernelSummary) -> dict[str, str]:
    """A row for each fact; empty for the kinds of instruction that the kernel lacks."""
    facts = {name: str(count) for name, count in summary.totals.items()}
    for kind, widths in summary.widths.items():
        facts[kind] = ", ".join(f"{count} x {bits}-bit" for bits, count in widths.items())
    for family, opcodes in summary.families.items():
        facts[family] = ", ".join(f"{count} x {opcode}" for opcode, count in opcodes.items())
    facts["tensor_core"] = facts["tensor_core"] or "none"
    return {name.replace("_", " "): text for name, text in facts.items()}


def _show_kernel(
    report: Report, subject: InspectedArtifact, summary: KernelSummary, languages: Sequence[str]
) -> None:
    report.say(f"  {summary.kernel.name}")
    report.say(table([row for row in _facts(summary).items() if row[1]], "    "))
    for cause in summary.local_memory:
        report.say("    " + str(cause).replace("\n", "\n    "))
    for language in languages:
        report.say(f"    {language.upper()}")
        for passage in beside_source(_code(subject, summary, language), subject.origin):
            if passage.file:
                report.say(f"      {display_path(passage.file)}:{passage.line}: {passage.source}")
            report.say("\n".join(" " * (8 if x[-1] == ":" else 10) + x for x in passage.code))


def _show_difference(report: Report, old: Chosen, new: Chosen, languages: Sequence[str]) -> None:
    report.say(f"- {_title(old[0])}\n+ {_title(new[0])}")
    pairs = [(name, name) for name in old[1] if name in new[1]]
    # A param may be a template argument, and so part of the name.
    gone, added = (
        [n for n in own[1] if n not in other[1]] for own, other in ((old, new), (new, old))
    )
    for name in list(gone):
        if twin := next((n for n in added if n.partition("<")[0] == name.partition("<")[0]), None):
            pairs.append((name, twin))
            gone.remove(name)
            added.remove(twin)
    differences = []
    for first, second in pairs:
        summaries = old[1][first], new[1][second]
        before, after = map(_facts, summaries)
        changed = {
            k: (before[k] or "none", after[k] or "none") for k in before if before[k] != after[k]
        }
        report.say(f"  {first}" + f" -> {second}" * (first != second))
        rows = [(name, was, "->", now) for name, (was, now) in changed.items()]
        is_same = [x.text for x in summaries[0].code] == [x.text for x in summaries[1].code]
        unchanged = "the same machine code" if is_same else "other code, with the same figures"
        report.say(table(rows, "    ") or f"    {unchanged}")
        patches = {
            name: code_difference(
                _code(old[0], summaries[0], name), _code(new[0], summaries[1], name)
            )
            for name in languages
        }
        for language, patch in patches.items():
            report.say("\n      ".join([f"    {language.upper()}", *patch]))
        keys = [name.replace(" ", "_") for name in changed]
        differences.append(
            {"old": first, "new": second, "changed": keys, "same_code": is_same, **patches}
        )
    for sign, names in (("-", gone), ("+", added)):
        for name in names:
            report.say(f"{sign} {name}")
            differences.append(
                {"old": name if sign == "-" else None, "new": name if sign == "+" else None}
            )
    report.extra["diff"] = differences

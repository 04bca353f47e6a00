"""Printing for `kbuild inspect`."""

from __future__ import annotations

from kbuild.base.errors import display_path
from kbuild.build.inspection.diff import ArtifactDiff
from kbuild.build.inspection.result import InspectedKernel, Inspection, InspectResult
from kbuild.cli.output import Output, table


def _title(inspection: Inspection) -> str:
    config, key = inspection.subject.config, inspection.subject.key
    return f"{config.label}, version {config.recipe.version}  {key[:12]}"


def print_inspection(output: Output, inspection: Inspection, result: InspectResult) -> None:
    if result.kernels:
        output.say(_title(inspection))
    for kernel in result.kernels:
        output.say(f"  {kernel.name}")
        facts = inspection.facts(kernel.name)
        rows = [(name.replace("_", " "), text) for name, text in facts.items() if text]
        output.say(table(rows, "    "))
        for cause in inspection.kernels[kernel.name].local_memory:
            output.say("    " + str(cause).replace("\n", "\n    "))
        _print_listings(output, kernel)


def _print_listings(output: Output, kernel: InspectedKernel) -> None:
    for language, listing in kernel.listings.items():
        output.say(f"    {language.upper()}")
        for passage in listing:
            if passage.file:
                output.say(f"      {display_path(passage.file)}:{passage.line}: {passage.source}")
            output.say("\n".join(map(_indent_code, passage.code)))


def _indent_code(line: str) -> str:
    is_label = line.endswith(":")
    return " " * (8 if is_label else 10) + line


def print_diff(output: Output, old: Inspection, new: Inspection, diff: ArtifactDiff) -> None:
    output.say(f"- {_title(old)}\n+ {_title(new)}")
    for kernel in diff.diff:
        if kernel.old is None or kernel.new is None:
            output.say(f"- {kernel.old}" if kernel.old else f"+ {kernel.new}")
            continue
        is_renamed = kernel.old != kernel.new
        output.say(f"  {kernel.old} -> {kernel.new}" if is_renamed else f"  {kernel.old}")
        if kernel.changed:
            before, after = old.facts(kernel.old), new.facts(kernel.new)
            rows = [
                (fact.replace("_", " "), before[fact] or "none", "->", after[fact] or "none")
                for fact in kernel.changed
            ]
            output.say(table(rows, "    "))
        elif kernel.same_code:
            output.say("    the same machine code")
        else:
            output.say("    other code, with the same figures")
        for language, patch in kernel.patches.items():
            output.say("\n      ".join([f"    {language.upper()}", *patch]))

"""Printing what was compiled."""

from __future__ import annotations

from kbuild.build.compile import CompileResult
from kbuild.build.results import Build
from kbuild.cli.output import INDENT, Output
from kbuild.plan.artifact import RESOURCES


def print_build(output: Output, build: Build, result: CompileResult) -> None:
    text = build.config.label
    if result.key and result.kernels:
        text += f"  {result.key[:12]}  {len(result.kernels)} kernel(s), up to {_most_used(result)}"
    if result.downloaded:
        text += ", from the remote cache"
    output.status(result.status, text)
    for reason in build.miss:
        output.say(f"{INDENT}missed: {reason}")
    output.warn(*build.warnings)
    if build.error:
        output.fail(build.error)


def _most_used(result: CompileResult) -> str:
    amounts = []
    for resource in RESOURCES:
        if most := max(getattr(kernel, resource) for kernel in result.kernels):
            amounts.append(f"{most} {resource.replace('_', ' ')}")
    return ", ".join(amounts)

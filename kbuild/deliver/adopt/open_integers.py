"""Settle a template's integer that no caller gives, by running the kernel with another value."""

from __future__ import annotations

import contextlib

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt import cases
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.runner import DraftRunner


def guess_about(name: str) -> str:
    return f"the template argument `{name}` is a guess"


def settle_open_integers(draft: Draft, runner: DraftRunner) -> None:
    """Any value will do for one that is an axis of the buffers, or that changes no result."""
    names = [name for name in draft.params if guess_about(name) in draft.guesses]
    if not names or any(each.guess for each in draft.buffers):
        return
    expected = cases.run_cases(draft, runner)
    for name in names:
        other = _with_axis(draft, name)
        is_axis = other != draft
        with contextlib.suppress(KbuildError):
            outcomes = _run_with(other, name, 2 * int(draft.params[name][0]), runner)
            pairs = list(zip(expected, outcomes, strict=True))
            if is_axis and all(old.unwritten == new.unwritten for old, new in pairs):
                draft.arguments = other.arguments
                _conclude(draft, name, "It is an axis of the buffers, so list the lengths you need")
            elif all(cases.are_alike(*pair) for pair in pairs):
                _conclude(draft, name, "Another value gave the same results")


def _conclude(draft: Draft, name: str, reason: str) -> None:
    draft.guesses.remove(guess_about(name))
    draft.notes.append(f"no launch gives the template argument `{name}` a constant. {reason}")


def _with_axis(draft: Draft, name: str) -> Draft:
    """Name the constant factor of each buffer whose offsets are multiplied by a param."""
    draft, value = draft.copy(), int(draft.params[name][0])
    for buffer in (each for each in draft.buffers if name in each.multipliers):
        *others, last = buffer.sizes
        if last.isdecimal() and int(last) % value == 0:
            rest = int(last) // value
            buffer.sizes = [*others, name, str(rest)] if rest > 1 else [*others, name]
    return draft


def _run_with(draft: Draft, name: str, value: int, runner: DraftRunner) -> list[cases.Outcome]:
    other = draft.copy()
    other.params[name] = [value]
    (build,) = runner.builder.build([runner.config(other)])
    numbers = ({each: case[each] for each in other.inputs} for case in other.cases)
    programs = (runner.bind(build.config, build.need(), each) for each in numbers)
    return [runner.worker.call(cases.run, each) for each in programs]

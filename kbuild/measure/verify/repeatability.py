"""Check that an output is written in full, and is the same each time. That needs no reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

import numpy as np

from kbuild.device.program import Program
from kbuild.device.protocol import Array, Session
from kbuild.measure.verify.patterns import describe_places
from kbuild.measure.verify.poison import bytes_of, holds_poison, other_poison
from kbuild.plan.plan import Buffer

# It launches the kernel again on the same inputs, with this poison byte, and returns its outputs.
Repeat = Callable[[int], Mapping[str, Array]]

# With any of these, a right kernel's results may depend on the order in which its threads run.
_ORDER_DEPENDENT = re.compile(
    r"\b(?:atom|red|multimem|cp\.reduce)\.|\bld\.(?:volatile|acquire|relaxed)\b(?![\w.]*shared)"
    r"|%(?:clock|globaltimer|smid|warpid|gridid)"
)


def must_repeat(program: Program) -> bool:
    has_waivers = bool(program.plan.config.recipe.waivers)
    return not has_waivers and not _ORDER_DEPENDENT.search(program.built.artifact.ptx)


def problems_without_reference(
    program: Program,
    session: Session,
    got: Mapping[str, Array],
    poison: int,
    repeat: Repeat,
    is_first_launch: bool,
) -> list[str]:
    """Return what is wrong with the outputs in `got`, whatever their values should be.

    A device that tracks writes and undefined values is asked to repeat only the first launch.
    """
    buffers = program.plan.buffers
    tracked = {name: session.unwritten(name) for name in got}
    problems = [
        _unwritten(buffers[name], flags)
        for name, flags in tracked.items()
        if flags is not None and flags.any()
    ]
    is_tracked = all(flags is not None for flags in tracked.values())
    if problems or not got or (is_tracked and not is_first_launch):
        return problems
    again = repeat(other_poison(poison))
    for name, first in got.items():
        output, second = buffers[name], again[name]
        is_unwritten = holds_poison(first, poison) & holds_poison(second, other_poison(poison))
        differs = np.any(bytes_of(first) != bytes_of(second), axis=-1)
        if is_unwritten.any():
            problems.append(_unwritten(output, is_unwritten))
        elif differs.any() and (must_repeat(program) or _nans(first) != _nans(second)):
            problems.append(_unrepeatable(output, differs, first, second))
    return problems


def _nans(array: Array) -> int:
    return int(np.count_nonzero(array != array))


def _first_index(flags: Array) -> list[int]:
    return [int(i) for i in np.unravel_index(np.argmax(flags), flags.shape)]


def _unwritten(output: Buffer, flags: Array) -> str:
    name = output.name
    lines = [
        f"{np.count_nonzero(flags)} of the {output.size} elements of `{name}` were never written;"
        f" the first is {name}{_first_index(flags)}",
        describe_places(np.flatnonzero(flags), output.shape),
        f"if the kernel should leave them as they are, mark `{name}` as `inout`",
    ]
    return "\n".join(filter(None, lines))


def _unrepeatable(output: Buffer, differs: Array, first: Array, second: Array) -> str:
    index = _first_index(differs)
    return (
        f"`{output.name}` differs in {np.count_nonzero(differs)} of {output.size} elements between"
        f" two launches on the same inputs; {output.name}{index} was {first[tuple(index)]},"
        f" and then {second[tuple(index)]}\n"
        "the kernel has a race, reads memory that it was not given, or keeps state between launches"
    )

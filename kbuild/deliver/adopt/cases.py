"""Run a sized draft on its cases with random data, as `verify` will."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kbuild.base.errors import CheckFailed, KbuildError, listed
from kbuild.deliver.adopt.accesses import Access
from kbuild.deliver.adopt.conditions import require
from kbuild.deliver.adopt.draft import Draft, DraftArgument, bracketed, multiplied
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.deliver.adopt.sampling import Sampler
from kbuild.device.program import Program
from kbuild.device.protocol import AbsentLane, Array, Device, TimedOut, UnwrittenRead
from kbuild.measure.verify.check import ROUNDS
from kbuild.measure.verify.data import make_inputs

_TIME_LIMIT = 20
_TILES = (8, 32)
_LIKENESS = 1e-2  # of two results that differ only in the order of a sum


@dataclass(frozen=True)
class Outcome:
    outputs: dict[str, Array]
    unwritten: set[str]  # the outputs that are not written in full


def run(device: Device, program: Program) -> Outcome:
    """Launch it on each of the distributions that `verify` starts with."""
    plan, unwritten = program.plan, set[str]()
    with device.open(program) as session:
        for number, kind in reversed(list(enumerate(ROUNDS))):
            session.poison([each.name for each in plan.outputs if not each.arg.is_input], 0xFF)
            for name, array in make_inputs(plan, number, kind.data).items():
                session.write(name, array)
            session.run(_TIME_LIMIT)
            flags = {each.name: session.unwritten(each.name) for each in plan.outputs}
            unwritten.update(
                name for name, each in flags.items() if each is not None and each.any()
            )
        return Outcome({each.name: session.read(each.name) for each in plan.outputs}, unwritten)


def run_cases(draft: Draft, runner: DraftRunner) -> list[Outcome]:
    return [runner.worker.call(run, runner.program(draft, each)) for each in draft.cases]


def make_cases_run(draft: Draft, accesses: Mapping[str, Access], runner: DraftRunner) -> None:
    """Find data on which the cases show no fault, or raise the first fault."""
    try:
        outcomes = run_cases(draft, runner)
    except TimedOut:
        raise  # Other data would take as long.
    except CheckFailed as fault:
        narrowed = [*_with_round_sizes(draft, fault), *_with_other_data(draft, accesses)]
        for other in (*_with_covers(draft), *sorted(narrowed, key=lambda each: len(each.guesses))):
            with contextlib.suppress(KbuildError):
                outcomes = run_cases(other, runner)
                draft.data, draft.require = other.data, other.require
                draft.cases, draft.notes = other.cases, other.notes
                draft.arguments, draft.guesses = other.arguments, other.guesses
                break
        else:
            raise fault from None
    for buffer in draft.buffers:  # The data may decide which elements of an output are written.
        if buffer.role == "out" and any(buffer.name in each.unwritten for each in outcomes):
            buffer.role = "out zero" if buffer.filling else "inout"
            buffer.remark = "the kernel writes only a part of it"


def _with_covers(draft: Draft) -> Iterator[Draft]:
    """The data of the measured runs may have hidden the last row, which leaves such as `n - 1`."""
    other = draft.copy()
    for buffer in other.buffers:
        if any(" - " in each for each in buffer.sizes):
            buffer.sizes = buffer.cover or buffer.sizes
    if other.arguments != draft.arguments:
        yield other


def _with_round_sizes(draft: Draft, fault: CheckFailed) -> Iterator[Draft]:
    """A kernel may use the lanes of a whole warp, or the whole of a tile that it filled in part."""
    sampler, threads = Sampler(draft), multiplied(draft.launch["block"])
    conditions = {}
    if isinstance(fault, AbsentLane) and sampler.inputs_of(threads):
        conditions[f"{bracketed(threads)} % 32 == 0"] = "faults unless its warps are whole"
    if isinstance(fault, UnwrittenRead):
        for multiple, name in itertools.product(_TILES, filter(sampler.is_size, draft.inputs)):
            conditions[f"{name} % {multiple} == 0"] = (
                f"reads unwritten memory if `{name}` is ragged"
            )
    for condition, reason in conditions.items():
        other = draft.copy()
        require(other, condition, reason)
        yield from _with_repaired_cases(other)


def _with_repaired_cases(draft: Draft) -> Iterator[Draft]:
    """Yield the draft, if each of its cases can be made to meet its conditions."""
    sampler, old = Sampler(draft), draft.cases
    draft.cases = [each for each in map(sampler.repaired, old) if each is not None]
    if len(draft.cases) < len(old):
        return
    for name in filter(sampler.is_size, draft.inputs):
        if max(each[name] for each in draft.cases) == 1 < max(each[name] for each in old):
            draft.guesses.append(f"`require` leaves `{name}` at 1, so the cases test little")
    yield draft


def _with_other_data(draft: Draft, accesses: Mapping[str, Access]) -> Iterator[Draft]:
    """Yield drafts in which one input has a narrower kind of data, and then all that can."""
    inputs = [each for each in draft.buffers if each.name in accesses and each.role != "out"]
    floats = [each for each in inputs if draft.dtype_of(each).kind == "float"]
    indices = [each for each in inputs if each.indices and not each.indices.offsets]
    kinds = {
        "in [0, 1)": [each for each in floats if accesses[each.name].steers],
        "distinct": indices,
        "distinct in each row": indices,
        "sorted": indices,
        "above 0": indices,
    }
    for kind, buffers in kinds.items():
        for chosen in [*([each] for each in buffers), *([buffers] if buffers[1:] else [])]:
            other = draft.copy()
            for buffer in chosen:
                _narrow(other, buffer, kind)
            other.notes.append(
                f"the kernel faults unless the values of {listed(each.name for each in chosen)} are"
                f" {kind}, so `data` gives such values. If it is meant for others, that is a bug"
            )
            yield from _with_repaired_cases(other)


def _narrow(draft: Draft, buffer: DraftArgument, kind: str) -> None:
    if not buffer.indices:
        draft.data[buffer.name] = "uniform"
        return
    limit = buffer.indices.limit
    if kind == "sorted":
        draft.data[buffer.name] = f"np.sort({draft.data[buffer.name]})"
    elif kind == "above 0":
        draft.data[buffer.name] = f"rng.integers(1, {limit}, size=shape)"
        draft.require.append(f"{limit} > 1")
    elif kind == "distinct":
        draft.data[buffer.name] = f"rng.choice({limit}, shape, replace=False)"
        if limit != multiplied(buffer.sizes):
            draft.require.append(f"{limit} >= {multiplied(buffer.sizes)}")
    else:
        draft.data[buffer.name] = f"rng.random((*shape[:-1], {limit})).argsort()[..., : shape[-1]]"
        draft.require.append(f"{limit} >= {buffer.sizes[-1]}")


def confirm_launch(draft: Draft, runner: DraftRunner) -> None:
    """A guessed launch stands if one with more blocks, or smaller ones, gives the same results."""
    guessed = [key for key in ("block", "grid") if key in draft.guessed_launch]
    if not guessed or any(each.guess for each in draft.buffers):
        return
    expected = run_cases(draft, runner)
    other = draft.copy()
    if "grid" in guessed:
        # A size of the grid that the cases choose has to be one of the buffers' dimensions.
        free = draft.inputs.keys() - {each.name for each in draft.arguments}
        dimensions = {size for each in draft.buffers for size in each.sizes}
        if not free & set(draft.launch["grid"]) <= dimensions:
            return
        other.launch["grid"] = [
            size if size in (*free, "1") else f"2 * ({size})" for size in draft.launch["grid"]
        ]
    if "block" in guessed:
        if not draft.lets.keys() >= set(draft.launch["block"]):
            return
        first = draft.launch["block"][0]
        other.lets[first] = str(int(draft.lets[first]) // 2)
    with contextlib.suppress(KbuildError):
        if all(map(are_alike, expected, run_cases(other, runner))):
            draft.guessed_launch = [key for key in draft.guessed_launch if key not in guessed]
            what = " and ".join(guessed)
            draft.notes.append(
                f"the {what} did not come from the host code. Another gave the same results"
            )


def are_alike(first: Outcome, second: Outcome) -> bool:
    pairs = ((each, second.outputs[name]) for name, each in first.outputs.items())
    return all(
        a.shape == b.shape
        and np.allclose(a.astype(float), b.astype(float), _LIKENESS, _LIKENESS, equal_nan=True)
        for a, b in pairs
    )


def choose_bench(draft: Draft, runner: DraftRunner) -> None:
    draft.bench = draft.cases[-1:]
    for numbers in reversed(list(Sampler(draft).larger(draft.cases[0]))):
        with contextlib.suppress(KbuildError):
            runner.program(draft, numbers)
            draft.bench = [numbers]
            return

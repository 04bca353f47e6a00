"""`verify --mutate`: measure how many planted bugs the cases that have passed would catch."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, display_path
from kbuild.base.results import INLINE
from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.results import CompiledConfig
from kbuild.device.program import Program
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.check import check
from kbuild.measure.verify.mutants import (
    COMPARISON,
    OFFSET,
    SWITCH,
    Mutant,
    find_mutants,
    marker,
    with_switches,
)
from kbuild.measure.verify.neighbours import cost
from kbuild.measure.verify.run import VerifyOptions
from kbuild.measure.verify.trials import Trial
from kbuild.plan.artifact import Place
from kbuild.plan.config_id import ConfigId
from kbuild.runtime.work import ParameterLayout, SymbolWrite

# A mutant has hung if one of its blocks takes this much longer than the whole right case did.
_HANG_FACTOR = 5
_LEAST_TIME_LIMIT = 1.0


@dataclass(frozen=True)
class Survivor:
    file: str
    line: int
    kind: str
    instruction: str
    reached: bool  # whether any case executes the instruction


@dataclass(frozen=True)
class MutationResult:
    config: ConfigId = field(metadata=INLINE)
    possible: int  # the mutants from which the sample was drawn
    mutants: int
    caught: int
    share: float | None  # None if there is no mutant
    survivors: list[Survivor]


@dataclass(frozen=True)
class MutationSection:
    mutation: list[MutationResult]


@dataclass(frozen=True)
class _Case:
    trial: Trial  # whose program has the switches
    places: set[Place]  # those that it reaches
    time_limit: float


def mutate(
    trials: Sequence[Trial], worker: DeviceWorker, most: int, options: VerifyOptions
) -> MutationResult:
    """Try up to `most` mutants on `trials`, which have passed with one artifact on the CPU device.

    It records no verdict.
    """
    first = trials[0]
    assert first.program
    built = first.program.built
    possible = _possible_mutants(built)
    mutants = _sample(possible, most, options.seed)
    ptx = with_switches(built.artifact.ptx, mutants)
    switched = replace(built, artifact=replace(built.artifact, ptx_bytes=ptx.encode()))
    survivors = []
    with options.progress(f"mutants of {first.label}") as show:
        show(0, len(mutants))
        cases = _cases(trials if mutants else (), switched, worker, options.time_limit)
        for number, mutant in enumerate(mutants, 1):
            reaching = [case for case in cases if marker(number) in case.places]
            if not any(_catches(case, number, worker) for case in reaching):
                survivors.append(_survivor(mutant, built, bool(reaching)))
            show(number, len(mutants))
    caught = len(mutants) - len(survivors)
    return MutationResult(
        config=ConfigId.of(first.recipe, first.config),
        possible=len(possible),
        mutants=len(mutants),
        caught=caught,
        share=caught / len(mutants) if mutants else None,
        survivors=sorted(survivors, key=lambda each: (each.file, each.line, each.kind)),
    )


def _possible_mutants(built: CompiledConfig) -> list[Mutant]:
    """A barrier inside a header is one that the source asked for, but a comparison there is not."""
    artifact = built.artifact
    functions = set(reachable(parse_ptx(artifact.ptx), [each.symbol for each in artifact.kernels]))
    found = []
    for mutant in find_mutants(artifact.ptx):
        origin = built.origin(mutant.place)
        is_inlined = origin != built.origin(mutant.place[:1])
        is_in_a_header = is_inlined and mutant.kind in (COMPARISON, OFFSET)
        if origin and mutant.function in functions and not is_in_a_header:
            found.append(mutant)
    return found


def _sample(mutants: Sequence[Mutant], most: int, seed: int) -> list[Mutant]:
    """Draw from each kind in turn, so that many loads do not crowd out a few barriers."""
    by_kind: dict[str, list[Mutant]] = {}
    for mutant in random.Random(seed).sample(mutants, len(mutants)):
        by_kind.setdefault(mutant.kind, []).append(mutant)
    turns = itertools.zip_longest(*by_kind.values())
    return [mutant for turn in turns for mutant in turn if mutant][:most]


def _with_active(program: Program, number: int) -> Program:
    write = SymbolWrite(SWITCH, "", ParameterLayout(4), number.to_bytes(4, "little"))
    return replace(program, work=replace(program.work, symbols=[*program.work.symbols, write]))


def _cases(
    trials: Sequence[Trial], switched: CompiledConfig, worker: DeviceWorker, time_limit: float
) -> list[_Case]:
    """Run each case with no mutant active, to learn what it reaches. The cheapest comes first."""
    cases = []
    programs = [(t, replace(t.program, built=switched)) for t in trials if t.program]
    programs.sort(key=lambda each: cost(each[1].plan))
    # The first case is run twice, because its first time includes the C++ compiler's.
    for trial, program in [*programs[:1], *programs]:
        started = time.monotonic()
        try:
            report = worker.call(check, program, time_limit, trial.rounds)
        except KbuildError as error:
            message = f"cannot mutate {trial.label}, since with no bug planted: {error.message}"
            raise CannotRun(message, error.where) from None
        limit = max(_LEAST_TIME_LIMIT, _HANG_FACTOR * (time.monotonic() - started))
        blocks = report.observations.basic_blocks
        places = {place for block in blocks if blocks[block] for place in block.places}
        cases.append(_Case(replace(trial, program=program), places, min(limit, time_limit)))
    return cases[1:]


def _catches(case: _Case, number: int, worker: DeviceWorker) -> bool:
    assert case.trial.program
    program = _with_active(case.trial.program, number)
    try:
        worker.call(check, program, case.time_limit, case.trial.rounds)
    except KbuildError as error:
        return isinstance(error, CheckFailed)
    return False


def _survivor(mutant: Mutant, built: CompiledConfig, is_reached: bool) -> Survivor:
    origin = built.origin(mutant.place)
    assert origin
    return Survivor(display_path(origin[0]), origin[1], mutant.kind, mutant.opcode, is_reached)

"""Find misuses of a wgmma's registers, by following the control flow from it and to it.

A wgmma owns its accumulators and its registers of A until a wgmma.wait_group covers it. It also
needs a wgmma.fence after any other instruction has accessed them.

Branches often depend on each other, as when only a loop's last turn both waits and stores. So an
access counts only if no path at all has the wait or the fence between it and the wgmma.

The compiler copies the operands of inline assembly with `mov`, and ptxas removes those copies
again. So a `mov` between registers is no access here: it only gives a value another name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from kbuild.build.ptx.control_flow import ControlFlow, reachable
from kbuild.build.ptx.syntax import Address, Function, Group, Instruction, Operand, names_in_all
from kbuild.build.toolchain.job import BODY

_MULTIPLY = "wgmma.mma_async"
_COMMIT = "wgmma.commit_group"
_WAIT = "wgmma.wait_group"
_FENCE = "wgmma.fence"
_MOST_GROUPS = 8  # No wait can leave this many groups pending.
_UNCOMMITTED = -1
_READS_SUMS = "reads its accumulators"
_CHANGES_A = "changes its registers of A"


class Hazard(NamedTuple):
    message: str  # It continues a sentence whose subject is the thread that executes the wgmma.
    is_warning: bool = False


def find_hazard(function: Function, operands: Sequence[Operand]) -> Hazard | None:
    """Return what is wrong with the registers of the wgmma that has this very tuple of operands."""
    flow = ControlFlow(function)
    start = next(i for i, each in enumerate(flow.instructions) if each.operands is operands)
    hazards = [*_accesses_in_flight(flow, start), *_missing_fences(flow, start)]
    return min(hazards, key=lambda hazard: hazard.is_warning, default=None)


def _may_use_local_memory(function: Function, instruction: Instruction) -> bool:
    """Return whether this may load or store a fragment that the compiler keeps in local memory.

    That happens in a debug build, or if an index is not constant. The compiler puts those
    accesses right beside the wgmma, and ptxas then waits for each wgmma at once.
    """
    if instruction.name not in ("ld", "st"):
        return False
    if any(word.startswith(("global", "shared", "param")) for word in instruction.modifiers):
        return False
    return any(each.space == "local" for each in function.variables.values())


def _written_and_read(instruction: Instruction) -> tuple[frozenset[str], frozenset[str]]:
    operands = instruction.operands or ()
    results = 0 if operands and isinstance(operands[0], Address) else 1
    return frozenset(names_in_all(operands[:results])), frozenset(names_in_all(operands[results:]))


def _fragments(wgmma: Instruction) -> tuple[frozenset[str], frozenset[str]]:
    """Return a wgmma's accumulators, and its registers of A if it has any."""
    operands = wgmma.operands or ()
    a = [operand for operand in operands[1:2] if isinstance(operand, Group)]
    return frozenset(names_in_all(operands[:1])), frozenset(names_in_all(a))


def _have_same_shape(first: Instruction, second: Instruction) -> bool:
    return re.findall(r"m64n\d+", first.opcode) == re.findall(r"m64n\d+", second.opcode)


def _is_move(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("mov.")


def _may_execute(instruction: Instruction, opcode: str) -> bool:
    """Whether this is such an instruction, or a call of a function that may have one."""
    return instruction.opcode.startswith((opcode, "call"))


def _describe(instruction: Instruction) -> str:
    places = []
    for path, line in instruction.place:
        file = PurePath(path).name
        places.append(f"line {line} of the rendered source" if file == BODY else f"{file}:{line}")
    where = f" at {', inlined at '.join(places)}" if places else ""
    return f"`{instruction.opcode}`{where}"


class _InFlight(NamedTuple):
    """The state on one path from a wgmma."""

    age: int = _UNCOMMITTED  # How many groups have been committed after the wgmma's own.
    sums: frozenset[str] = frozenset()  # The accumulators, and their copies.
    computed: frozenset[str] = frozenset()  # The registers that have had a new value since.


def _is_covered(instruction: Instruction, age: int) -> bool:
    if not instruction.opcode.startswith(_WAIT):
        return _may_execute(instruction, _WAIT)
    return any(age >= getattr(pending, "value", 0) for pending in instruction.operands or ())


def _misuse(
    wgmma: Instruction,
    accumulators: frozenset[str],
    a: frozenset[str],
    instruction: Instruction,
    state: _InFlight,
) -> str:
    """Say what an instruction does to the registers of a wgmma in flight, if that is wrong."""
    written, read = _written_and_read(instruction)
    if _is_move(instruction):
        if written & a and read & state.computed:
            return _CHANGES_A
        if written & accumulators and state.sums and not read & state.sums:
            return "writes its accumulators"
        return ""
    if written & a:
        return _CHANGES_A
    if read & state.sums:
        return _READS_SUMS
    if instruction.opcode.startswith(_MULTIPLY):
        if written & state.sums and not _have_same_shape(wgmma, instruction):
            return "has another shape and uses its accumulators"
    elif written & accumulators & state.sums:
        return "writes its accumulators"
    return ""


def _step(instruction: Instruction, state: _InFlight) -> _InFlight:
    if instruction.opcode.startswith(_COMMIT):
        return state._replace(age=min(state.age + 1, _MOST_GROUPS))
    written, read = _written_and_read(instruction)
    if _is_move(instruction) and read & state.sums:
        return state._replace(sums=state.sums | written)
    # A later wgmma that adds to the same accumulators takes them over, and has its own check.
    sums = state.sums - written if written & state.sums else state.sums
    if _is_move(instruction) and not read & state.computed:
        return state._replace(sums=sums)
    return state._replace(sums=sums, computed=state.computed | written)


def _may_be_prefetch(flow: ControlFlow, i: int, age: int) -> bool:
    """Whether a write may be that of the next A, which the source assigns only after the wait.

    The compiler does not know that the old A is still in use, and gives both the same registers.
    """
    following = (each for each in flow.instructions[i + 1 :] if each.opcode.startswith("wgmma"))
    wait = next(following, None)
    return not _is_move(flow.instructions[i]) and wait is not None and _is_covered(wait, age)


def _accesses_in_flight(flow: ControlFlow, start: int) -> Iterator[Hazard]:
    wgmma = flow.instructions[start]
    accumulators, a = _fragments(wgmma)
    misuses: dict[int, tuple[str, int]] = {}
    waits = set()
    all_sums = set(accumulators)
    seen = set()
    pending = [(i, _InFlight(sums=accumulators)) for i in flow.after(start)]
    while pending:
        i, state = pending.pop()
        if i == start or (i, state.age) in seen:
            continue
        seen.add((i, state.age))
        instruction = flow.instructions[i]
        if _is_covered(instruction, state.age):
            waits.add(i)
            continue
        if misuse := _misuse(wgmma, accumulators, a, instruction, state):
            if state.age == _UNCOMMITTED and _may_use_local_memory(flow.function, instruction):
                return
            misuses.setdefault(i, (misuse, state.age))
        state = _step(instruction, state)
        all_sums |= state.sums
        if state.sums or a:
            pending += [(following, state) for following in flow.after(i)]
    if not misuses:
        return

    def ends_use(i: int) -> bool:
        """Whether the wgmma starts again, or its accumulators get new values for another tile."""
        instruction = flow.instructions[i]
        written, read = _written_and_read(instruction)
        is_reset = _is_move(instruction) and bool(written & all_sums) and not read & all_sums
        return i == start or is_reset

    # A wait that comes only after a misuse does not excuse that one in a loop's next turn.
    first_misuses = reachable([start], flow.after, lambda i: i == start or i in misuses)
    after_waits = reachable(waits & first_misuses, flow.after, lambda i: i == start)
    with_sums = reachable(waits & first_misuses, flow.after, ends_use)
    for i, (misuse, age) in misuses.items():
        if i not in first_misuses or i in (with_sums if misuse == _READS_SUMS else after_waits):
            continue
        instruction = flow.instructions[i]
        message = f"starts a wgmma that is still in flight when {_describe(instruction)} {misuse}"
        if misuse == _CHANGES_A and i > start and _may_be_prefetch(flow, i, age):
            advice = (
                ", so ptxas serialises the wgmmas. If the compiler has reused those registers, "
                "make them operands of the wait's asm statement"
            )
            yield Hazard(message + advice, is_warning=True)
        else:
            needs = "wgmma.commit_group and a " if age == _UNCOMMITTED else ""
            yield Hazard(f"{message}: a {needs}wgmma.wait_group that covers it must come first")


def _unfenced_accesses(flow: ControlFlow, start: int) -> Iterator[int]:
    """Yield the last accesses to a wgmma's registers, on the paths to it that have no fence."""
    wgmma = flow.instructions[start]
    accumulators, a = _fragments(wgmma)
    seen = set()
    pending = [(i, accumulators, a) for i in flow.before(start)]
    while pending:
        i, sums, factors = pending.pop()
        instruction = flow.instructions[i]
        if i in seen or _may_execute(instruction, _FENCE):
            continue
        seen.add(i)
        written, read = _written_and_read(instruction)
        if _is_move(instruction):
            sums = sums - written | read if written & sums else sums
            factors = factors - written | read if written & factors else factors
        elif instruction.opcode.startswith(_MULTIPLY) and _have_same_shape(wgmma, instruction):
            if written & factors:
                yield i
            sums -= written
        elif written & (sums | factors) or read & sums & accumulators:
            if not _may_use_local_memory(flow.function, instruction):
                yield i
            sums, factors = sums - written, factors - written
        if sums or factors:
            pending += [(previous, sums, factors) for previous in flow.before(i)]


def _missing_fences(flow: ControlFlow, start: int) -> Iterator[Hazard]:
    def is_fence(i: int) -> bool:
        return _may_execute(flow.instructions[i], _FENCE)

    def ends_batch(i: int) -> bool:
        return is_fence(i) or flow.instructions[i].opcode.startswith((_COMMIT, _WAIT))

    def passes_fence(first: int) -> bool:
        """Whether some path from `first` to the wgmma has a fence."""
        on_the_way = reachable([first], flow.after, lambda i: i in (start, first))
        return not fences.isdisjoint(on_the_way)

    fences = set(filter(is_fence, reachable([start], flow.before, is_fence)))
    for i in _unfenced_accesses(flow, start):
        if passes_fence(i):
            continue
        message = (
            f"starts a wgmma with no wgmma.fence since {_describe(flow.instructions[i])} accessed "
            "its registers"
        )
        if any(map(is_fence, reachable([i], flow.before, ends_batch))):
            advice = (
                ". The fence comes before that access. If the compiler has moved the access there, "
                "make those registers operands of the fence's asm statement"
            )
            yield Hazard(message + advice, is_warning=True)
        else:
            yield Hazard(message)
    if flow.function.is_kernel and not is_fence(0) and not passes_fence(0):
        yield Hazard("starts its first wgmma with no wgmma.fence before it")

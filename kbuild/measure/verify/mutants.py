"""Plant small bugs in PTX. Each lies behind a switch, so that one translation serves them all."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kbuild.build.ptx.line_info import LineTracker
from kbuild.build.ptx.syntax import TYPE_BITS
from kbuild.plan.artifact import Place

SWITCH = "kbuild_mutant"  # the variable that holds the number of the active mutant, or 0
BARRIER = "dropped barrier"
WAIT = "dropped wait"
FENCE = "dropped fence"
COMPARISON = "flipped comparison"
OFFSET = "shifted offset"

_KINDS = {
    BARRIER: r"(bar|barrier)(\.cta|\.warp)?\.sync|barrier\.cluster\.wait",
    WAIT: r"(cp\.async(\.bulk)?|wgmma|griddepcontrol)\.wait|mbarrier\.(try|test)_wait",
    FENCE: r"fence\.|membar\.|wgmma\.fence",
    COMPARISON: r"setp\.",
    OFFSET: r"(ld|st|atom|red)\.(?!.*(param|local|async))",
}
_TOKEN = re.compile(
    r"""//[^\n]*
      | (?P<loc>\.loc\s[^\n]*)
      | \.(?:entry|func)\s+(?:\([^)]*\)\s*)?(?P<function>[\w$]+)
      | (?<![\w.$%])(?:@(?P<guard>!?[\w$%]+)\s+)?
        (?P<opcode>[a-z]+(?:\.[\w:]+)+)(?P<operands>\s[^;]*)?;""",
    re.VERBOSE,
)
# A switch's own instructions claim to be from this file, and from the line of their number.
_MARKER_FILE = "<mutants>"
_MARKER_FILE_NUMBER = 999_999


@dataclass(frozen=True)
class Mutant:
    kind: str
    function: str
    place: Place
    opcode: str
    operands: str
    guard: str  # such as "!%p1", or empty
    span: tuple[int, int]  # of the statement in the PTX
    loc: str  # the `.loc` directive that is in force there


def find_mutants(ptx: str) -> Iterator[Mutant]:
    lines = LineTracker(ptx)
    function = loc = ""
    for token in _TOKEN.finditer(ptx):
        if token["function"]:
            function, loc = token["function"], ""
        elif token["loc"]:
            loc = token["loc"]
            lines.follow(loc)
        elif (opcode := token["opcode"]) and loc:
            kind = next((kind for kind, form in _KINDS.items() if re.match(form, opcode)), None)
            if kind:
                operands, guard = token["operands"] or "", token["guard"] or ""
                yield Mutant(
                    kind, function, lines.place, opcode, operands, guard, token.span(), loc
                )


def marker(number: int) -> Place:
    """Return the place that a run reaches whenever it comes to this mutant's instruction."""
    return ((_MARKER_FILE, number),)


def with_switches(ptx: str, mutants: Sequence[Mutant]) -> str:
    """Return PTX in which `mutants` are numbered from 1. It is for the CPU device alone."""
    numbered = sorted(enumerate(mutants, 1), key=lambda each: each[1].span, reverse=True)
    for number, mutant in numbered:
        start, end = mutant.span
        ptx = ptx[:start] + _switched(mutant, number) + ptx[end:]
    return f'{ptx}\n.const .align 4 .u32 {SWITCH};\n.file {_MARKER_FILE_NUMBER} "{_MARKER_FILE}"\n'


def _switched(mutant: Mutant, number: int) -> str:
    lines = [
        "{ .reg .u32 kb_active; .reg .pred kb_bug, kb_usual;",
        f".loc {_MARKER_FILE_NUMBER} {number} 0",
        f"ld.const.u32 kb_active, [{SWITCH}];",
        f"setp.eq.u32 kb_bug, kb_active, {number};",
        f"setp.ne.u32 kb_usual, kb_active, {number};",
    ]
    if mutant.guard:
        unless = mutant.guard[1:] if mutant.guard.startswith("!") else f"!{mutant.guard}"
        for predicate in ("kb_bug", "kb_usual"):
            lines.append(f"@{unless} setp.ne.u32 {predicate}, kb_active, kb_active;")
    lines += [mutant.loc, f"@kb_usual {mutant.opcode}{mutant.operands};"]
    lines += [f"@kb_bug {statement};" for statement in _in_its_place(mutant)]
    return "\n".join([*lines, "}"])


def _in_its_place(mutant: Mutant) -> list[str]:
    """Return the statements that run in place of the mutant's instruction."""
    results = mutant.operands.partition(",")[0].split("|")
    if mutant.kind == COMPARISON:
        flips = [f"not.pred {result}, {result}" for result in results if result.strip() != "_"]
        return [mutant.opcode + mutant.operands, *flips]
    if mutant.kind == OFFSET:
        words = mutant.opcode.split(".")
        count = next((int(word[1]) for word in words if re.fullmatch(r"v\d", word)), 1)
        size = count * next((TYPE_BITS[word] // 8 for word in words if word in TYPE_BITS), 1)
        return [mutant.opcode + mutant.operands.replace("]", f"+{size}]", 1)]
    if mutant.opcode.startswith("mbarrier"):  # The phase seems to have ended.
        return [f"setp.eq.u32 {results[0]}, kb_active, kb_active"]
    return []

"""A kernel's resources, and its instructions of interest, as counted in its machine code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.build.local_memory import LocalMemoryCause, Origin, find_causes
from kbuild.build.toolchain.sass import CodeLine, disassemble
from kbuild.plan.artifact import RESOURCES, Artifact, CompiledKernel

ACCESSES = {
    "LDG": "global_loads",
    "STG": "global_stores",
    "LDGSTS": "async_copies",
    "LDS": "shared_loads",
    "STS": "shared_stores",
    "LDL": "local_loads",
    "STL": "local_stores",
    "LD": "generic_loads",
    "ST": "generic_stores",
}
_FAMILIES = {
    "tensor_core": r"\w*MMA\b",
    "matrix_moves": r"(LDSM|STSM)\b",
    "bulk_copies": r"(UTMA(LDG|STG|REDG)|UBLK(CP|RED))\b",
}


@dataclass(frozen=True)
class KernelSummary:
    kernel: CompiledKernel
    code: Sequence[CodeLine]
    widths: dict[str, dict[int, int]]  # for each kind of access, its count at each width in bits
    families: dict[str, dict[str, int]]  # for each family, the count of each opcode
    local_memory: Sequence[LocalMemoryCause]

    @property
    def totals(self) -> dict[str, int]:
        used = {name: getattr(self.kernel, name) for name in RESOURCES}
        return {**used, "instructions": sum(bool(line.opcode) for line in self.code)}


def _width(modifiers: Sequence[str]) -> int:
    """Return the bits that a load or a store moves, given its modifiers."""
    sizes = (re.fullmatch(r"[US]?(8|16|64|128|256)", word) for word in modifiers)
    return next((int(size[1]) for size in sizes if size), 32)


def summarise(artifact: Artifact, origin: Origin) -> list[KernelSummary]:
    found = []
    codes = disassemble(artifact.cubin)
    for kernel in artifact.kernels:
        code = codes[kernel.symbol]
        # ptxas pads some sequences with loads that are never executed.
        opcodes = Counter(line.opcode for line in code if not line.text.startswith("@!PT "))
        widths: dict[str, Counter[int]] = {kind: Counter() for kind in ACCESSES.values()}
        for opcode, count in opcodes.items():
            name, *modifiers = opcode.split(".")
            if name in ACCESSES:
                widths[ACCESSES[name]][_width(modifiers)] += count
        families = {
            family: {
                opcode: n for opcode, n in sorted(opcodes.items()) if re.match(pattern, opcode)
            }
            for family, pattern in _FAMILIES.items()
        }
        widest_first = {kind: dict(sorted(w.items(), reverse=True)) for kind, w in widths.items()}
        causes = find_causes(artifact, kernel, origin)
        found.append(KernelSummary(kernel, code, widest_first, families, causes))
    return found

"""A cubin's machine code, from NVIDIA's nvdisasm."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.locate import find_programs
from kbuild.build.toolchain.tools import release_in, tool_output
from kbuild.plan.artifact import Place


@dataclass(frozen=True)
class CodeLine:
    """An instruction or a label."""

    text: str
    place: Place

    @property
    def opcode(self) -> str:
        """The instruction's name with its modifiers, such as LDG.E.128. A label has none."""
        words = [word for word in self.text.split() if not word.startswith("@")]
        return "" if self.text.endswith(":") else words[0]


def find_disassembler() -> Path:
    """Return the newest nvdisasm. One on PATH may be older than the compiler of the cubin."""
    programs = list(dict.fromkeys(find_programs("nvdisasm")))
    if not programs:
        raise CannotRun("nvdisasm was not found", hint="pip install nvidia-cuda-nvdisasm")
    return programs[0] if len(programs) == 1 else max(programs, key=_release)


def _release(nvdisasm: Path) -> int:
    try:
        return release_in(tool_output([nvdisasm, "--version"]))
    except CannotRun:
        return 0  # If no other runs either, disassembling a cubin reports the problem.


@lru_cache(maxsize=1)  # asked again for each of a cubin's kernels that spills
def disassemble(cubin: bytes) -> dict[str, list[CodeLine]]:
    """Return each kernel's code by its symbol, including that of the functions that it calls."""
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        listing = tool_output([find_disassembler(), "-c", "-gi", Path(folder, "kernel.cubin")])
    found: dict[str, list[CodeLine]] = {}
    lines: list[CodeLine] = []
    place: Place = ()
    starts_new_place = True
    for text in listing.splitlines():
        # An inlined instruction has several of these comments: its own line, then its callers'.
        if match := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            if starts_new_place:
                place = ()
            place = (*place, (match[1], int(match[2])))
            starts_new_place = False
        elif match := re.fullmatch(r"\.text\.(\S+):", text):
            lines, place = found.setdefault(match[1], []), ()
        elif match := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;|(\.L_\w+:)", text):
            lines.append(CodeLine(" ".join((match[1] or match[2]).split()), place))
            starts_new_place = True
    for lines in found.values():
        while lines and lines[-1].opcode in ("", "NOP"):  # padding
            lines.pop()
    return found

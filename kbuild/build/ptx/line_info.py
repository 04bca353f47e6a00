"""Follow the `.loc` directives of PTX, to find the source line that an instruction comes from."""

from __future__ import annotations

import re

from kbuild.plan.artifact import Place

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"\n]*)"', re.MULTILINE)
# A position is a file's number, a line and a column.
_POSITION = re.compile(r"(?:\.loc|inlined_at)\s+(\d{1,9})\s+(\d{1,9})\s+(\d+)")
_NO_POSITION = ("", "0", "")
_MAX_INLINING_DEPTH = 64


class LineTracker:
    """Its `place` is the current source line, followed by the calls that it was inlined at."""

    def __init__(self, ptx: str) -> None:
        self._files: dict[str, str] = dict(_FILE.findall(ptx))
        self._places: dict[tuple[str, ...], Place] = {}  # The latest place of each position.
        self.place: Place = ()

    def follow(self, directive: str) -> None:
        position, *inlined_at = _POSITION.findall(directive) or [_NO_POSITION]
        place = self._line_of(position)
        if inlined_at:
            place += self._places.get(inlined_at[0]) or self._line_of(inlined_at[0])
        self._places[position] = place[:_MAX_INLINING_DEPTH]
        # Line 0 marks code that the compiler made up, which stays with the line before it.
        if int(position[1]) or inlined_at:
            self.place = self._places[position]

    def _line_of(self, position: tuple[str, ...]) -> Place:
        file, line, _column = position
        return ((self._files.get(file, ""), int(line)),)

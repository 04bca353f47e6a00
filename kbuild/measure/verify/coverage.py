"""Which lines and branches of the user's own source have run on the CPU device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import display_path
from kbuild.build.results import CompiledConfig
from kbuild.device.observations import Observations
from kbuild.plan.artifact import Place

Ways = tuple[bool, bool]  # whether a branch has fallen through, and whether it has been taken


def own_line(built: CompiledConfig, place: Place) -> tuple[Path, int] | None:
    """Return the innermost line of `place` that is in neither kbuild's headers nor CUDA's."""
    found = built.origin(place)
    if found is None or not found[1] or found[0].is_relative_to(shipped.TEMPLATES / "kbuild"):
        return None
    return found


@dataclass(frozen=True)
class FileCoverage:
    file: str
    lines: int  # those that have code
    lines_reached: int
    branch_ways: int  # two for each conditional instruction of each variant's PTX
    branch_ways_reached: int
    unreached_lines: list[int]
    one_way_lines: list[int]  # those whose branches have all gone the same way every time


@dataclass
class _File:
    lines: dict[int, bool] = field(default_factory=dict)
    # For each line, its branches by their module and number. A compiler may copy a branch.
    branches: dict[int, dict[tuple[str, int], Ways]] = field(default_factory=dict)


class Coverage:
    """The coverage of any number of artifacts. A line is reached if any of them reaches it."""

    def __init__(self) -> None:
        self._files: dict[Path, _File] = defaultdict(_File)

    def add(self, built: CompiledConfig, observed: Observations) -> None:
        line_of = cache(lambda position: own_line(built, (position,)))
        for block, is_reached in observed.basic_blocks.items():
            positions = {position for place in block.places for position in place}
            for path, line in filter(None, map(line_of, positions)):
                lines = self._files[path].lines
                lines[line] = is_reached or lines.get(line, False)
        for way, is_reached in observed.branch_ways.items():
            if way.place and (found := line_of(way.place[0])):
                branches = self._files[found[0]].branches.setdefault(found[1], {})
                ways = list(branches.get((way.module, way.number), (False, False)))
                ways[way.is_taken] |= is_reached
                branches[way.module, way.number] = ways[0], ways[1]

    def files(self) -> list[FileCoverage]:
        return [_summary(path, self._files[path]) for path in sorted(self._files)]

    def lcov(self, name: str) -> Iterator[str]:
        """Yield the lines of an lcov tracefile. It counts 1 for whatever has run at all."""
        for path in sorted(self._files):
            file = self._files[path]
            summary = _summary(path, file)
            yield from (f"TN:{name}", f"SF:{path.absolute()}")
            for line in sorted(file.branches):
                for block, ways in enumerate(file.branches[line].values()):
                    for branch, is_reached in enumerate(ways):
                        times = int(is_reached) if any(ways) else "-"
                        yield f"BRDA:{line},{block},{branch},{times}"
            yield from (f"BRF:{summary.branch_ways}", f"BRH:{summary.branch_ways_reached}")
            yield from (f"DA:{line},{int(file.lines[line])}" for line in sorted(file.lines))
            yield from (f"LF:{summary.lines}", f"LH:{summary.lines_reached}", "end_of_record")


def _summary(path: Path, file: _File) -> FileCoverage:
    ways = [way for each in file.branches.values() for pair in each.values() for way in pair]
    return FileCoverage(
        file=display_path(path),
        lines=len(file.lines),
        lines_reached=sum(file.lines.values()),
        branch_ways=len(ways),
        branch_ways_reached=sum(ways),
        unreached_lines=sorted(line for line, is_reached in file.lines.items() if not is_reached),
        one_way_lines=sorted(n for n, each in file.branches.items() if _is_one_way(each.values())),
    )


def _is_one_way(branches: Iterable[Ways]) -> bool:
    fell_through, taken = map(any, zip(*branches, strict=True))
    return fell_through != taken

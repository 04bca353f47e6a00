"""What `bench` says about a sweep as a whole."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import KbuildError
from kbuild.base.results import INLINE, OPTIONAL, Bindings, Unbounded
from kbuild.measure.bench.gate import Comparison
from kbuild.recipe.cases import describe

# The figures by which a sweep may rate its shapes. More is better for each.
SPEEDUP, CEILING_SHARE, SECTOR_SHARE = "speedup", "ceiling_share", "sector_share"
_MEANINGS = {
    SPEEDUP: "the best peer's time over kbuild's",
    CEILING_SHARE: "the share of the ceiling, since no peer ran",
    SECTOR_SHARE: "ideal sectors over actual ones (counts, not times)",
}


@dataclass(frozen=True)
class ShapeSource:
    seed: Unbounded | None  # None if no shape was chosen at random
    family: str | None
    file: str | None

    @property
    def options(self) -> str:
        """The options of `bench` that give these shapes."""
        given = {"--shapes": self.file, "--family": self.family, "--seed": self.seed}
        pairs = [(name, str(value)) for name, value in given.items() if value is not None]
        return shlex.join(word for pair in pairs for word in pair)


@dataclass(frozen=True)
class RatedShape:
    case: Bindings
    value: float
    peer: str | None  # the fastest


@dataclass(frozen=True)
class UnratedShape:
    case: Bindings
    status: str  # "failed", "not_run", or "measured" if it has a time and no figure
    message: str


@dataclass(frozen=True)
class PeerSummary:
    """One peer's time over kbuild's, on the shapes at which it ran."""

    name: str
    measured: int
    geometric_mean: float | None
    least: float | None
    message: str  # why it has no time at the first shape that lacks one


@dataclass(frozen=True)
class SweepSummary:
    recipe: str
    variants: Bindings
    params: Bindings  # those that the command line chose
    source: ShapeSource = field(metadata=INLINE)
    shapes: int
    figure: str
    geometric_mean: float | None  # of the shapes that are not `unrated`
    least: float | None
    worst: Sequence[RatedShape]
    unrated: Sequence[UnratedShape]
    peers: Sequence[PeerSummary]
    comparison: Comparison | None = field(default=None, metadata=OPTIONAL)

    @property
    def subject(self) -> str:
        return f"{self.recipe} {describe({**self.variants, **self.params})}".strip()

    @property
    def meaning(self) -> str:
        return _MEANINGS.get(self.figure, self.figure)

    @property
    def extent(self) -> str:
        """Text such as "38 of 40 shapes"."""
        return f"{self.shapes - len(self.unrated)} of {self.shapes} shapes"

    def show(self, value: float | None) -> str:
        if value is None:
            return "none"
        return f"{value:.3f}x" if self.figure == SPEEDUP else f"{value:.1%}"

    def gate_error(self) -> KbuildError | None:
        return self.comparison.error(f"the sweep of {self.subject}") if self.comparison else None

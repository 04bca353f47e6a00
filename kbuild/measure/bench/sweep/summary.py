"""Rate each shape of a sweep, and sum them up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from kbuild.base.errors import first_line
from kbuild.base.results import Bindings
from kbuild.measure.bench.gate import Comparison
from kbuild.measure.bench.result import BenchResult, PeerResult
from kbuild.measure.bench.sweep.result import (
    CEILING_SHARE,
    SECTOR_SHARE,
    SPEEDUP,
    PeerSummary,
    RatedShape,
    ShapeSource,
    SweepSummary,
    UnratedShape,
)
from kbuild.plan.config import Config

_WORST_SHAPES = 5


def shape_of(result: BenchResult) -> Bindings:
    """Return a result's case without its floats, which the seed draws."""
    case = result.asked_case
    return {name: value for name, value in case.items() if not isinstance(value, float)} or case


def rate(result: BenchResult, figure: str) -> RatedShape | UnratedShape:
    case, gpu, counts = shape_of(result), result.gpu, result.counts
    if result.status != "measured":
        return UnratedShape(case, result.status, first_line(result.message))
    if figure == SPEEDUP:
        peer = gpu.best_peer if gpu else None
        if peer and peer.speedup:
            return RatedShape(case, peer.speedup, peer.name)
        reasons = [f"{p.name}: {first_line(p.message)}" for p in gpu.peers] if gpu else []
        return UnratedShape(case, result.status, "; ".join(["no peer ran", *reasons]))
    if gpu and gpu.ceiling_share:
        return RatedShape(case, gpu.ceiling_share, None)
    if counts and counts.sectors and counts.ideal_sectors:
        return RatedShape(case, counts.ideal_sectors / counts.sectors, None)
    return UnratedShape(case, result.status, "it moves no data")


def summarise(
    config: Config,
    params: Bindings,
    source: ShapeSource,
    results: Sequence[BenchResult],
    comparison: Comparison | None,
) -> SweepSummary:
    figure = _figure(results)
    shapes = [rate(result, figure) for result in results]
    rated = sorted((s for s in shapes if isinstance(s, RatedShape)), key=lambda s: s.value)
    values = [shape.value for shape in rated]
    by_peer: dict[str, list[PeerResult]] = {}
    for result in results:
        for peer in result.gpu.peers if result.gpu else ():
            by_peer.setdefault(peer.name, []).append(peer)
    return SweepSummary(
        recipe=config.recipe.name,
        variants=config.variants,
        params=params,
        source=source,
        shapes=len(results),
        figure=figure,
        geometric_mean=_geometric_mean(values),
        least=min(values, default=None),
        worst=rated[:_WORST_SHAPES],
        unrated=[shape for shape in shapes if isinstance(shape, UnratedShape)],
        peers=[_peer_summary(name, peers) for name, peers in by_peer.items()],
        comparison=comparison,
    )


def _figure(results: Sequence[BenchResult]) -> str:
    if any(result.device == "cpu" for result in results):
        return SECTOR_SHARE
    if any(result.gpu and result.gpu.best_peer for result in results):
        return SPEEDUP
    return CEILING_SHARE


def _peer_summary(name: str, peers: Sequence[PeerResult]) -> PeerSummary:
    speedups = [peer.speedup for peer in peers if peer.speedup]
    message = next((first_line(peer.message) for peer in peers if not peer.speedup), "")
    least = min(speedups, default=None)
    return PeerSummary(name, len(speedups), _geometric_mean(speedups), least, message)


def _geometric_mean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None

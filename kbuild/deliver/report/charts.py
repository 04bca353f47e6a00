"""The report's charts, drawn by Plotly. It reads markup in text, so users' text is escaped."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plotly import graph_objects as go
from plotly.subplots import make_subplots

from kbuild.deliver.report.findings import CardTimings, SweepFindings, TimedCase, TuningSpace
from kbuild.measure.bench.result import GB_PER_S, TFLOP_PER_S
from kbuild.measure.bench.sweep.result import SECTOR_SHARE, SPEEDUP
from kbuild.recipe.cases import describe

Figure = Any
_OWN, _GREY = "#0072b2", "#8a93a3"
_OTHERS = ("#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")
_HOVER = "%{hovertext}<extra></extra>"


def _escape(text: str) -> str:
    return html.escape(text, quote=False)


def _finish(figure: Figure, height: int = 360) -> Figure:
    legend = {"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0}
    margin = {"l": 10, "r": 10, "t": 30, "b": 10}
    figure.update_layout(template="none", height=height, legend=legend, margin=margin)
    figure.update_layout(font={"family": "system-ui, sans-serif"}, showlegend=True)
    figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
    return figure


def _points(name: str, rows: Iterable[tuple[object, object, str]], **style: Any) -> Any:
    """Return a scatter trace. Each row is an x, a y, and the text shown on hovering."""
    x, y, texts = zip(*rows, strict=True)
    hover = {"hovertext": list(map(_escape, texts)), "hovertemplate": _HOVER}
    return go.Scatter(name=_escape(name), x=x, y=y, **hover, **{"mode": "markers", **style})


def _peer_colours(timed: Sequence[TimedCase]) -> dict[str, str]:
    names = dict.fromkeys(name for each in timed for name in each.peers)
    return dict(zip(names, itertools.cycle(_OTHERS)))


def beside_peers(timed: Sequence[TimedCase]) -> Figure:
    figure = go.Figure()
    colours = {"kbuild": _OWN, **_peer_colours(timed)}
    for index, (name, colour) in enumerate(colours.items()):
        is_own = index == 0
        times = [each.us if is_own else each.peers.get(name) for each in timed]
        figure.add_bar(
            name=_escape(name),
            y=list(range(len(timed))),
            x=[
                100 * each.floor_us / us if us else None
                for each, us in zip(timed, times, strict=True)
            ],
            text=[f"{us:,.1f} µs" if us else None for us in times],
            textposition="outside",
            cliponaxis=False,
            hoverinfo="name+text",
            orientation="h",
            marker_color=colour,
        )
    labels = [f"<b>{_escape(each.subject)}</b><br>{_escape(each.case)}" for each in timed]
    figure.update_yaxes(tickvals=list(range(len(timed))), ticktext=labels, autorange="reversed")
    figure.update_yaxes(showgrid=False, zeroline=False, ticklabelstandoff=8)
    figure.update_xaxes(title="speed, as a share of the card's ceiling", ticksuffix="%")
    return _finish(figure, 110 + len(timed) * max(44, 19 * len(colours)))


def roofline(card: CardTimings) -> Figure | None:
    # Each case that has `flops`, with its arithmetic intensity in operations per byte.
    placed = [
        (each, each.tflop_per_s * each.us * 1e6 / each.nbytes)
        for each in card.timed
        if each.tflop_per_s and each.nbytes
    ]
    slope = card.ceilings.get("read" + GB_PER_S, 0) / 1e3  # in TB/s
    if not placed or not slope:
        return None
    figure = go.Figure()
    roofs = {
        key.removesuffix(TFLOP_PER_S): rate
        for key, rate in card.ceilings.items()
        if key.endswith(TFLOP_PER_S)
    }
    marks = [*(x for _, x in placed), *(rate / slope for rate in roofs.values())]
    left, right = min(marks) / 3, max(marks) * 3
    if not roofs:
        roofs = {"memory": slope * right}
    for (name, rate), dash in zip(roofs.items(), itertools.cycle(("solid", "dash", "dot"))):
        corners = [
            (x, min(rate, slope * x), f"{rate:.0f} TFLOP/s") for x in (left, rate / slope, right)
        ]
        line = {"color": _GREY, "dash": dash}
        figure.add_trace(_points(f"{name} ceiling", corners, mode="lines", line=line))
    subjects = dict.fromkeys(each.subject for each, _ in placed)
    for subject, colour in zip(subjects, itertools.cycle((_OWN, *_OTHERS))):
        rows = [(x, each.tflop_per_s, each.label) for each, x in placed if each.subject == subject]
        figure.add_trace(_points(subject, rows, marker={"color": colour, "size": 9}))
    figure.update_xaxes(type="log", dtick=1, title="operations for each byte that must move")
    figure.update_yaxes(type="log", dtick=1, title="TFLOP/s")
    return _finish(figure, 420)


def against_shape(timed: Sequence[TimedCase]) -> Figure:
    """Plot time against bytes, for the cases of one recipe and variant."""
    figure = go.Figure()
    timed = sorted(timed, key=lambda each: each.nbytes)

    def rows(times: Iterable[float | None]) -> list[tuple[float, float, str]]:
        pairs = zip(timed, times, strict=True)
        return [(each.nbytes, us, f"{each.case}: {us:,.2f} µs") for each, us in pairs if us]

    own = rows(each.us for each in timed)
    figure.add_trace(_points("kbuild", own, marker={"color": _OWN, "size": 9}))
    if floor := rows(each.floor_us for each in timed):
        marker = {"color": _GREY, "symbol": "line-ew-open", "size": 14}
        figure.add_trace(_points("the time at the card's ceiling", floor, marker=marker))
    for name, colour in _peer_colours(timed).items():
        theirs = rows(each.peers.get(name) for each in timed)
        marker = {"color": colour, "size": 9, "symbol": "diamond-open"}
        figure.add_trace(_points(name, theirs, marker=marker))
    figure.update_xaxes(type="log", dtick=1, tickformat="~s", title="bytes of inputs and outputs")
    figure.update_yaxes(type="log", tickformat="~r", title="µs")
    return _finish(figure, 300)


def sweep(found: SweepFindings) -> Figure:
    """Plot each shape's figure against its size, with a colour for each peer that was fastest."""
    summary, figure = found.summary, go.Figure()
    peers = dict.fromkeys(shape.peer for shape, _ in found.shapes)
    for peer, colour in zip(peers, itertools.cycle((_OWN, *_OTHERS))):
        rows = [
            (size, shape.value, f"{describe(shape.case)}: {summary.show(shape.value)}")
            for shape, size in found.shapes
            if shape.peer == peer
        ]
        name = f"against {peer}" if peer else "shapes"
        figure.add_trace(_points(name, rows, marker={"color": colour, "size": 9}))
    sizes = [size for _, size in found.shapes]
    level = "level with the peer" if summary.figure == SPEEDUP else "100%"
    for name, y, dash in (
        (level, 1.0, "solid"),
        ("geometric mean", summary.geometric_mean, "dash"),
    ):
        ends = [(x, y, summary.show(y)) for x in (min(sizes) / 1.2, max(sizes) * 1.2)]
        figure.add_trace(_points(name, ends, mode="lines", line={"color": _GREY, "dash": dash}))
    unit = "instructions" if summary.figure == SECTOR_SHARE else "time, µs"
    figure.update_xaxes(type="log", tickformat="~r", title=f"kbuild's {unit}")
    figure.update_yaxes(
        type="log", tickformat="~r", title=_escape(summary.figure.replace("_", " "))
    )
    return _finish(figure)


def tuning_space(space: TuningSpace) -> Figure:
    """Plot every candidate's time by rank, beside the best time that each choice allows."""
    figure = make_subplots(
        cols=2, shared_yaxes=True, column_widths=[0.4, 0.6], horizontal_spacing=0.02
    )

    def ranked(wanted: Mapping[str, str] | None) -> list[tuple[int, float, str]]:
        return [
            (rank, us, f"{describe(choices)}: {us:,.2f} µs")
            for rank, (choices, us) in enumerate(space.times, 1)
            if wanted in (None, choices)
        ]

    for name, wanted, marker in (
        ("candidates", None, {"color": _GREY, "size": 5}),
        ("default", space.default, {"color": _OTHERS[0], "size": 11, "symbol": "diamond"}),
        ("winner", space.winner, {"color": _OWN, "size": 13, "symbol": "star"}),
    ):
        if rows := ranked(wanted):
            figure.add_trace(_points(name, rows, marker=marker), 1, 1)
    if marks := _best_with_each_choice(space):
        marker = {"color": _OTHERS[1], "size": 8}
        figure.add_trace(_points("the best with each choice", marks, marker=marker), 1, 2)
    figure.update_xaxes(title="rank", zeroline=False, col=1)
    figure.update_xaxes(type="category", tickangle=-50, col=2)
    figure.update_yaxes(type="log", tickformat="~r").update_yaxes(title="µs", col=1)
    return _finish(figure, 380)


def _best_with_each_choice(space: TuningSpace) -> list[tuple[str, float, str]]:
    """Return a point for each value of each name that the search varied."""
    points = []
    for name in space.winner:
        best: dict[str, float] = {}
        for choices, us in space.times:  # the fastest come first
            if name in choices:
                best.setdefault(choices[name], us)
        if len(best) > 1:
            for value in sorted(best, key=lambda text: (len(text), text)):  # 64 comes before 128
                label, us = f"{name}={value}", best[value]
                points.append((_escape(label), us, f"{label}: {us:,.2f} µs"))
    return points

"""A timeline as one HTML page that needs no other file."""

from __future__ import annotations

import base64

import numpy as np

from kbuild.deliver.report.page import fill
from kbuild.measure.colocate.timeline import Timeline


def page(timeline: Timeline, notes: list[str]) -> bytes:
    kernels = list(timeline.kernels)
    sizes = [launch.sm.size for launch in timeline.launches]
    sm, start = timeline.column("sm"), timeline.column("start")
    slot = timeline.slots()
    # In this order the blocks of one slot are adjacent, and both their starts and ends rise,
    # so the page can find the visible ones by bisection.
    order = np.lexsort((timeline.column("end"), start, slot, sm))
    columns = {
        "sm": sm.astype("<u2"),
        "slot": slot.astype("<u2"),
        "start": (start - timeline.origin).astype("<f8"),
        "end": (timeline.column("end") - timeline.origin).astype("<f8"),
        "launch": np.repeat(range(len(sizes)), sizes).astype("<u4"),
        "block": np.concatenate([np.arange(size) for size in sizes]).astype("<u4"),
    }
    data = {
        "sms": max(timeline.sms, int(sm.max()) + 1),
        "kernels": [launches[0].label for launches in timeline.kernels.values()],
        "launches": [(kernels.index((x.run, x.kernel)), x.repeat) for x in timeline.launches],
        **{
            name: base64.b64encode(column[order].tobytes()).decode()
            for name, column in columns.items()
        },
    }
    return fill("timeline.html", timeline=timeline, notes=notes, data=data)

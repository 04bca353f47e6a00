"""A timeline in the JSON trace format that Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator

from kbuild.measure.colocate.timeline import Timeline

_SLOTS_PER_SM = 1000


def _events(timeline: Timeline) -> Iterator[dict[str, object]]:
    """Show each SM as a process. A thread's slices may not overlap, so each slot is a thread."""
    origin = timeline.origin
    slots = iter(timeline.slots().tolist())
    threads = set()
    for launch in timeline.launches:
        blocks = zip(launch.sm.tolist(), launch.start.tolist(), launch.end.tolist(), strict=True)
        for block, (sm, start, end) in enumerate(blocks):
            thread = (sm + 1) * _SLOTS_PER_SM + next(slots)
            threads.add(thread)
            yield {
                "ph": "X",
                "name": launch.kernel,
                "cat": launch.run,
                "pid": sm + 1,
                "tid": thread,
                "ts": (start - origin) / 1000,
                "dur": (end - start) / 1000,
                "args": {"run": launch.run, "repeat": launch.repeat, "block": block},
            }
    for thread in sorted(threads):
        process, slot = divmod(thread, _SLOTS_PER_SM)
        common = {"ph": "M", "pid": process, "tid": thread}
        yield {**common, "name": "thread_name", "args": {"name": f"slot {slot}"}}
        if slot == 0:
            yield {**common, "name": "process_name", "args": {"name": f"SM {process - 1:03}"}}
            yield {**common, "name": "process_sort_index", "args": {"sort_index": process}}


def trace_json(timeline: Timeline) -> bytes:
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(timeline))
    return f'{{"displayTimeUnit":"ns","traceEvents":[\n{events}\n]}}\n'.encode()

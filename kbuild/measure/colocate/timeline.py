"""Where and when each block ran, and what follows from that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbuild.build.toolchain.patches import RECORD_WORDS
from kbuild.device.protocol import Array

# A block that runs for less than this may end before the host has released the next kernel.
_LONG_ENOUGH_NS = 60_000


@dataclass(frozen=True)
class TracedLaunch:
    """One launch. Its arrays have an element for each block, and times are in nanoseconds."""

    run: str
    kernel: str
    repeat: int
    sm: Array
    start: Array
    end: Array

    @classmethod
    def of(cls, run: str, kernel: str, repeat: int, records: Array) -> TracedLaunch:
        start, end, sm = records.view(np.int64).reshape(-1, RECORD_WORDS).T
        # A block that leaves by `exit` inside a called function records no end time.
        return cls(run, kernel, repeat, sm, start, np.maximum(start, end))

    @property
    def label(self) -> str:
        return self.run if self.run == self.kernel else f"{self.run}: {self.kernel}"

    @property
    def sms(self) -> list[int]:
        return [int(sm) for sm in np.unique(self.sm)]

    @property
    def span_us(self) -> float:
        return float(self.end.max() - self.start.min()) / 1000


@dataclass(frozen=True)
class Timeline:
    title: str
    card: str
    sms: int
    launches: Sequence[TracedLaunch]

    @property
    def origin(self) -> int:
        return min(int(launch.start.min()) for launch in self.launches)

    @property
    def span_us(self) -> float:
        return (max(int(launch.end.max()) for launch in self.launches) - self.origin) / 1000

    @property
    def kernels(self) -> dict[tuple[str, str], list[TracedLaunch]]:
        """The launches, grouped by their run and kernel."""
        found: dict[tuple[str, str], list[TracedLaunch]] = {}
        for launch in self.launches:
            found.setdefault((launch.run, launch.kernel), []).append(launch)
        return found

    def column(self, name: str) -> Array:
        """Return "sm", "start" or "end" for all the blocks of all the launches."""
        return np.concatenate([getattr(launch, name) for launch in self.launches])

    @property
    def sms_used(self) -> int:
        return len(np.unique(self.column("sm")))

    def slots(self) -> Array:
        """Return for each block the lowest slot of its SM that is free when the block starts."""
        sm, start, end = (self.column(name).tolist() for name in ("sm", "start", "end"))
        slots = np.zeros(len(sm), np.int64)
        busy_until: dict[int, list[int]] = {}  # for each SM, when each of its slots becomes free
        for block in np.argsort(self.column("start"), kind="stable").tolist():
            ends = busy_until.setdefault(sm[block], [])
            slot = next((i for i, until in enumerate(ends) if until <= start[block]), len(ends))
            if slot == len(ends):
                ends.append(end[block])
            else:
                ends[slot] = end[block]
            slots[block] = slot
        return slots

    def occupied(self) -> tuple[float, float]:
        """Return the share of all SM time with any block, and with blocks of two or more runs."""
        names = list(dict.fromkeys(launch.run for launch in self.launches))
        block_run = np.concatenate(
            [np.full(launch.sm.size, names.index(launch.run)) for launch in self.launches]
        )
        # Each block gives two events, its start and its end. Sort them by SM, and then by time.
        times = np.concatenate([self.column("start"), self.column("end")])
        order = np.lexsort((times, np.tile(self.column("sm"), 2)))
        change = np.repeat([1, -1], block_run.size)[order]
        event_run = np.tile(block_run, 2)[order]
        # After an SM's last event no run is present, so the step to the next SM is never counted.
        runs_present = np.zeros(order.size, np.int64)
        for index in range(len(names)):
            runs_present += np.cumsum(np.where(event_run == index, change, 0)) > 0
        until_next_event = np.diff(times[order], append=0)
        total_ns = max(self.span_us * 1000 * self.sms, 1)
        busy_ns = float(until_next_event[runs_present >= 1].sum())
        shared_ns = float(until_next_event[runs_present >= 2].sum())
        return busy_ns / total_ns, shared_ns / total_ns


def observe_sharing(
    first: TracedLaunch, second: TracedLaunch, sms: int, per_sm: int
) -> bool | None:
    """Return whether `second` started on an SM of `first` before any block of `first` ended.

    Return None if the trace cannot show whether it could have. An SM holds `per_sm` blocks of
    `second`. The GPU prefers the emptiest SMs, even where it could share, so a kernel that fits on
    the idle SMs proves nothing by staying on them.
    """
    deadline = first.end.min()
    early = second.start < deadline
    for sm, start in zip(second.sm[early], second.start[early], strict=True):
        if np.any((first.sm == sm) & (first.start <= start)):
            return True
    is_brief = deadline - first.start.min() < _LONG_ENOUGH_NS
    was_first = first.start.min() <= second.start.min()
    had_room = second.sm.size <= (sms - len(first.sms)) * per_sm
    return None if is_brief or had_room or not was_first else False

"""Where and when each block ran, and what follows from that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbuild.build.toolchain.patches import RECORD_WORDS
from kbuild.device.protocol import Array

# A block that ends sooner may be gone before the host has let the next kernel go.
_LONG_ENOUGH_NS = 60_000


@dataclass(frozen=True)
class Traced:
    """One launch. Its arrays have an element for each block, and times are in nanoseconds."""

    run: str
    kernel: str
    repeat: int
    sm: Array
    start: Array
    end: Array

    @classmethod
    def of(cls, run: str, kernel: str, repeat: int, records: Array) -> Traced:
        start, end, sm = records.view(np.int64).reshape(-1, RECORD_WORDS).T
        # A block that leaves by `exit` inside a called function has no end.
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
    launches: Sequence[Traced]

    @property
    def origin(self) -> int:
        return min(int(launch.start.min()) for launch in self.launches)

    @property
    def span_us(self) -> float:
        return (max(int(launch.end.max()) for launch in self.launches) - self.origin) / 1000

    @property
    def kernels(self) -> dict[tuple[str, str], list[Traced]]:
        """The launches of each run's each kernel."""
        found: dict[tuple[str, str], list[Traced]] = {}
        for launch in self.launches:
            found.setdefault((launch.run, launch.kernel), []).append(launch)
        return found

    def column(self, name: str) -> Array:
        return np.concatenate([getattr(launch, name) for launch in self.launches])

    def slots(self) -> Array:
        """For each block, the lowest row of its SM that is free when it starts."""
        sm, start, end = (self.column(name).tolist() for name in ("sm", "start", "end"))
        rows = np.zeros(len(sm), np.int64)
        busy_until: dict[int, list[int]] = {}
        for block in np.argsort(self.column("start"), kind="stable").tolist():
            ends = busy_until.setdefault(sm[block], [])
            row = next((i for i, until in enumerate(ends) if until <= start[block]), len(ends))
            ends[row : row + 1] = [end[block]]
            rows[block] = row
        return rows

    def occupied(self) -> tuple[float, float]:
        """The shares of all the SMs' time with any block, and with blocks of two or more runs."""
        names = list(dict.fromkeys(launch.run for launch in self.launches))
        run = np.concatenate([np.full(x.sm.size, names.index(x.run)) for x in self.launches])
        times = np.concatenate([self.column("start"), self.column("end")])
        order = np.lexsort((times, np.tile(self.column("sm"), 2)))
        change, run = np.repeat([1, -1], run.size)[order], np.tile(run, 2)[order]
        present = sum(np.cumsum(change * (run == index)) > 0 for index in range(len(names)))
        lasting, whole = np.diff(times[order], append=0), max(self.span_us * 1000 * self.sms, 1)
        any_, several = (float(lasting[np.asarray(present) >= n].sum()) / whole for n in (1, 2))
        return any_, several


def observe_sharing(first: Traced, second: Traced, sms: int, per_sm: int) -> bool | None:
    """Whether `second` started beside `first` while all of that ran; None if it cannot show.

    An SM holds `per_sm` blocks of `second`. The GPU prefers the emptiest SMs, even where it could
    share, so a kernel that fits on the idle ones proves nothing by keeping to them.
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

"""Share work among several processes on one GPU, within the host's and the GPU's memory."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.device.worker import DeviceWorker
from kbuild.plan.plan import Plan

_F64 = 8
# A reference holds its inputs and outputs in f64, and may have a few temporaries of their size.
_COPIES = 3
# The BLAS of a reference with this much arithmetic keeps every core busy. Two such jobs hide each
# other's serial parts, and more would only fight.
_HEAVY_FLOPS = 1e11
_MOST_HEAVY = 2


@dataclass(eq=False)
class Job:
    plan: Plan  # from which its needs are estimated
    work: Callable[[DeviceWorker], None]
    error: KbuildError | None = None  # once it has run

    @property
    def host_bytes(self) -> int:
        return sum(2 * b.nbytes + _COPIES * _F64 * b.size for b in self.plan.arguments)

    @property
    def device_bytes(self) -> int:
        return 2 * sum(buffer.nbytes for buffer in self.plan.buffers.values())

    @property
    def is_heavy(self) -> bool:
        return (self.plan.flops or 0) >= _HEAVY_FLOPS

    def run(self, worker: DeviceWorker) -> None:
        try:
            self.work(worker)
            self.error = None
        except KbuildError as error:
            self.error = error


class JobQueue:
    """Hands out the largest job that fits beside those that run. Any job fits alone."""

    def __init__(self, jobs: Sequence[Job], host_bytes: float, device_bytes: float) -> None:
        self._waiting = sorted(jobs, key=lambda job: (-(job.plan.flops or 0), -job.host_bytes))
        self._running: list[Job] = []
        self._host_bytes = host_bytes
        self._device_bytes = device_bytes
        self._changed = threading.Condition()

    def _fits(self, job: Job) -> bool:
        jobs = [*self._running, job]
        return not self._running or (
            sum(each.host_bytes for each in jobs) <= self._host_bytes
            and sum(each.device_bytes for each in jobs) <= self._device_bytes
            and sum(each.is_heavy for each in jobs) <= _MOST_HEAVY
        )

    def take(self) -> Job | None:
        """Wait for a job that fits, or return None if none is left."""
        with self._changed:
            while self._waiting:
                if job := next(filter(self._fits, self._waiting), None):
                    self._waiting.remove(job)
                    self._running.append(job)
                    return job
                self._changed.wait()
            return None

    def finish(self, job: Job) -> None:
        with self._changed:
            self._running.remove(job)
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()


def run_jobs(
    jobs: Sequence[Job],
    queue: JobQueue,
    main: DeviceWorker,
    helpers: Sequence[DeviceWorker],
    prepare_main: Callable[[], None],
    show: Callable[[int, int], None],
) -> None:
    """Run the queue's jobs, and end the helpers, so that `main` then has the GPU to itself."""
    done = itertools.count(1)

    def serve(worker: DeviceWorker) -> None:
        try:
            if worker is main:
                prepare_main()
            else:
                worker.info()
        except KbuildError:  # A GPU in exclusive mode takes only one process.
            if worker is not main:
                return
        while job := queue.take():
            try:
                job.run(worker)
            finally:
                queue.finish(job)
            show(next(done), len(jobs))

    show(0, len(jobs))
    with ThreadPoolExecutor(1 + len(helpers)) as threads:
        try:
            list(threads.map(serve, [main, *helpers]))
        except BaseException:
            queue.cancel()
            main.retire()
            raise
        finally:
            for helper in helpers:
                helper.retire()
    for job in jobs:
        if helpers and isinstance(job.error, CannotRun):  # The others may have had its memory.
            job.run(main)

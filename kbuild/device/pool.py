"""All the devices that a command may use, and sharing work among those of one model."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.base.ray_cluster import RayCluster
from kbuild.base.worker import WorkerLost
from kbuild.device.machine import ChildProcess, LocalMachine, Machine
from kbuild.device.protocol import DeviceInfo
from kbuild.device.worker import DeviceWorker

T = TypeVar("T")
R = TypeVar("R")
_ATTEMPTS = 3


def _info_or_error(worker: DeviceWorker) -> DeviceInfo | KbuildError:
    for _ in range(_ATTEMPTS):
        try:
            return worker.info()
        except WorkerLost as loss:
            problem = loss
        except KbuildError as error:
            return error
    return CannotRun(f"a worker was lost: {problem}")


def _cluster_workers(choice: str, cluster: RayCluster) -> list[DeviceWorker]:
    kind = choice
    if choice == "auto":
        kind = "cuda" if cluster.gpus else "cpu"
    actors = cluster.workers(kind == "cuda")
    if not actors:
        raise CannotRun(f"the Ray cluster has no {'GPU' if kind == 'cuda' else 'CPU'}")
    return [DeviceWorker(kind, ChildProcess(kind, each), is_on_cluster=True) for each in actors]


class DevicePool:
    def __init__(
        self, choice: str, cluster: RayCluster | None = None, machine: Machine | None = None
    ) -> None:
        """The devices are the cluster's, or else the machine's. None starts until it is needed."""
        self._machine = machine or LocalMachine()
        if cluster:
            self._workers = _cluster_workers(choice, cluster)
        else:
            self._workers = [DeviceWorker.first(choice, self._machine)]
        self.first = self._workers[0]
        self._helpers: list[DeviceWorker] = []

    def _add_other_local_gpus(self) -> None:
        info = _info_or_error(self.first)
        if isinstance(info, DeviceInfo):
            for index in range(len(self._workers), info.visible):
                self._workers.append(DeviceWorker("cuda", self._machine.process("cuda", index)))

    def groups(self, warn: Callable[[str], None]) -> list[list[DeviceWorker]]:
        """Return the devices that work, by model. If none does, return the first, to say why."""
        if not self.first.is_on_cluster:
            self._add_other_local_gpus()
        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                answers = list(threads.map(_info_or_error, self._workers))
            except BaseException:
                self.close()
                raise
        by_model: dict[object, list[DeviceWorker]] = {}
        for worker, answer in zip(self._workers, answers, strict=True):
            if isinstance(answer, DeviceInfo):
                by_model.setdefault(answer.target, []).append(worker)
        if not by_model:
            return [[self.first]]
        for answer in answers:
            if isinstance(answer, KbuildError):
                warn(f"a device is left out: {answer.message}")
        return sorted(by_model.values(), key=lambda workers: workers[0].name)

    def helpers(self, worker: DeviceWorker, count: int) -> list[DeviceWorker]:
        """Start more processes on the device of `worker`. A cluster's devices get none."""
        if worker.is_on_cluster:
            return []
        index = self._workers.index(worker)
        made = [
            DeviceWorker(worker.kind, self._machine.process(worker.kind, index))
            for _ in range(count)
        ]
        self._helpers += made
        for helper in made:
            helper.open_ahead()
        return made

    def close(self) -> None:
        for worker in (*self._workers, *self._helpers):
            worker.retire()


class _WorkQueue:
    """The indices of the items that are left. A worker waits while another might hand one back."""

    def __init__(self, items: int, workers: int) -> None:
        self.left = deque(range(items))
        self._workers = workers
        self._in_progress = 0
        self._changed = threading.Condition()

    def take(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self.left or not self._in_progress)
            if not self.left:
                return None
            self._in_progress += 1
            return self.left.popleft()

    def finish(self, to_repeat: int | None) -> None:
        with self._changed:
            self._in_progress -= 1
            if to_repeat is not None:
                self.left.appendleft(to_repeat)
            self._changed.notify_all()

    def leave(self) -> list[int]:
        """Take a worker out. If it was the last, return the items that nobody will do."""
        with self._changed:
            self._workers -= 1
            return [] if self._workers else list(self.left)


def spread(
    items: Sequence[T],
    workers: Sequence[DeviceWorker],
    work: Callable[[T, DeviceWorker], R],
    give_up: Callable[[T, KbuildError], R],
) -> Iterator[R]:
    """Yield each item's result, in order. An item whose worker is lost is done again."""
    if len(workers) == 1 and not workers[0].is_on_cluster:
        yield from (work(item, workers[0]) for item in items)
        return
    queue = _WorkQueue(len(items), len(workers))
    attempts = [0] * len(items)
    results = [Future[R]() for _ in items]

    def abandon(index: int, why: str) -> None:
        results[index].set_result(give_up(items[index], CannotRun(why)))

    def serve(worker: DeviceWorker) -> None:
        is_usable = True
        while is_usable and (index := queue.take()) is not None:
            to_repeat = None
            try:
                results[index].set_result(work(items[index], worker))
            except WorkerLost as loss:
                attempts[index] += 1
                if attempts[index] < _ATTEMPTS:
                    to_repeat = index
                else:
                    abandon(index, f"workers were lost: {loss}")
                is_usable = False
            except BaseException as error:
                results[index].set_exception(error)
            queue.finish(to_repeat)
            is_usable = is_usable or worker.recover()
        for index in queue.leave():
            abandon(index, "no device of this model is left")

    for worker in workers:
        threading.Thread(target=serve, args=[worker], daemon=True).start()
    try:
        yield from (result.result() for result in results)
    finally:
        queue.left.clear()

"""All the devices that a command may use, and sharing work among those of one model."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.base.ray_cluster import RayCluster, RayWorker
from kbuild.base.worker import Worker, WorkerLost
from kbuild.device.protocol import DeviceInfo
from kbuild.device.worker import DeviceWorker

T = TypeVar("T")
R = TypeVar("R")
_ATTEMPTS = 3


def _ask(lane: DeviceWorker) -> DeviceInfo | KbuildError:
    for _ in range(_ATTEMPTS):
        try:
            return lane.info()
        except WorkerLost as loss:
            problem = loss
        except KbuildError as error:
            return error
    return CannotRun(f"a worker was lost: {problem}")


class DevicePool:
    def __init__(self, choice: str, cluster: RayCluster | None = None) -> None:
        """Nothing starts until it is needed."""
        if cluster:
            kind = choice if choice != "auto" else "cuda" if cluster.gpus else "cpu"
            self._lanes = [DeviceWorker(kind, worker) for worker in cluster.workers(kind == "cuda")]
            if not self._lanes:
                raise CannotRun(f"the Ray cluster has no {'GPU' if kind == 'cuda' else 'CPU'}")
        else:
            self._lanes = [DeviceWorker(choice)]
        self.first, self._is_local = self._lanes[0], cluster is None

    def groups(self, warn: Callable[[str], None]) -> list[list[DeviceWorker]]:
        """The devices that work, by model. If none does, the first, which will say why."""
        if self._is_local and isinstance(info := _ask(self.first), DeviceInfo):
            listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            for index in range(len(self._lanes), info.visible):
                own = listed[index].strip() if index < len(listed) else str(index)
                self._lanes.append(DeviceWorker("cuda", Worker({"CUDA_VISIBLE_DEVICES": own})))
        with ThreadPoolExecutor(len(self._lanes)) as pool:
            try:
                answers = list(pool.map(_ask, self._lanes))
            except BaseException:
                self.close()
                raise
        found: dict[object, list[DeviceWorker]] = {}
        for lane, answer in zip(self._lanes, answers, strict=True):
            if isinstance(answer, DeviceInfo):
                found.setdefault(answer.target, []).append(lane)
        for answer in answers if found else ():
            if isinstance(answer, KbuildError):
                warn(f"a device is left out: {answer.message}")
        return sorted(found.values(), key=lambda lanes: lanes[0].name) or [[self.first]]

    def close(self) -> None:
        for lane in self._lanes:
            lane.retire()


class _Board:
    """The items that are left. A lane waits here while another might yet hand one back."""

    def __init__(self, count: int, lanes: int) -> None:
        self.left, self.busy, self.lanes = deque(range(count)), 0, lanes
        self.changed = threading.Condition()

    def take(self) -> int | None:
        with self.changed:
            self.changed.wait_for(lambda: self.left or not self.busy)
            self.busy += bool(self.left)
            return self.left.popleft() if self.left else None

    def finish(self, again: int | None) -> None:
        with self.changed:
            self.busy -= 1
            if again is not None:
                self.left.appendleft(again)
            self.changed.notify_all()

    def leave(self) -> list[int]:
        """The items that no lane remains for."""
        with self.changed:
            self.lanes -= 1
            return [] if self.lanes else list(self.left)


def spread(
    items: Sequence[T],
    lanes: Sequence[DeviceWorker],
    work: Callable[[T, DeviceWorker], R],
    give_up: Callable[[T, KbuildError], R],
) -> Iterator[R]:
    """Each item's result, in order. A lane does one at a time. A lost worker's is done again."""
    if len(lanes) == 1 and not isinstance(lanes[0].worker, RayWorker):
        yield from (work(item, lanes[0]) for item in items)
        return
    board, attempts = _Board(len(items), len(lanes)), [0] * len(items)
    results = [Future[R]() for _ in items]

    def abandon(index: int, why: str) -> None:
        results[index].set_result(give_up(items[index], CannotRun(why)))

    def serve(lane: DeviceWorker) -> None:
        is_fit = True
        while is_fit and (index := board.take()) is not None:
            again = None
            try:
                results[index].set_result(work(items[index], lane))
            except WorkerLost as loss:
                attempts[index] += 1
                if attempts[index] < _ATTEMPTS:
                    again = index
                else:
                    abandon(index, f"workers were lost: {loss}")
                is_fit = False
            except BaseException as error:
                results[index].set_exception(error)
            board.finish(again)
            is_fit = is_fit or lane.recover()
        for index in board.leave():
            abandon(index, "no device of this model is left")

    for lane in lanes:
        threading.Thread(target=serve, args=[lane], daemon=True).start()
    try:
        yield from (result.result() for result in results)
    finally:
        board.left.clear()

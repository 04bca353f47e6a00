"""Verify every shape of a sweep and its peers, in several processes, before anything is timed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.base.host_memory import available_memory
from kbuild.device.program import Program
from kbuild.device.protocol import TimingDevice
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.contest import Contest
from kbuild.measure.bench.measure import PeerTiming
from kbuild.measure.bench.peers import Peer, RecipePeer, TorchPeer
from kbuild.measure.bench.sweep.data import timing_inputs, verify_shape
from kbuild.measure.bench.sweep.parallel import Job, JobQueue, run_jobs
from kbuild.measure.bench.timing import TimingBuffers, TimingMethod
from kbuild.measure.bench.torch_operation import preload_torch
from kbuild.plan.plan import Plan

_USUAL_PROCESSES = 8  # Each takes a second to start, and NumPy uses several cores in each.
_PROCESS_BYTES = 1 << 30  # what a process takes by itself, on the host and on the GPU
_MEMORY_SHARE = 0.8  # of what is free


@dataclass(frozen=True)
class Processes:
    main: DeviceWorker  # It goes on to time.
    another: Callable[[], DeviceWorker]  # on the same GPU
    most: int | None  # None chooses by the number of cores


def _free_bytes(device: TimingDevice) -> int:
    return device.free_bytes()


def _compile_ahead(
    device: TimingDevice, plan: Plan, peers: Sequence[Peer], method: TimingMethod, folder: Path
) -> None:
    """Call compiled peers once, so that the process that times finds them in Inductor's cache."""
    preload_torch(device, with_compiler=True)
    with device.scope() as scope:
        inputs = timing_inputs(folder, plan)
        buffers = TimingBuffers(device, scope, plan, inputs, replace(method, warm=True))
        for peer in peers:
            peer.prepare(buffers).results()


class _ShapeCheck:
    """The jobs of one shape, and what they make of its contest."""

    def __init__(self, contest: Contest, program: Program, method: TimingMethod, folder: Path):
        self._peers = [
            replace(peer, is_in_sweep=True) if isinstance(peer, TorchPeer) else peer
            for peer in contest.peers
        ]
        self._contest = contest
        self._program = program
        self._method = method
        self._folder = folder
        self._own = Job(program.plan, self._verify_own)
        self._of_peers = {
            id(peer): Job(peer.program.plan, partial(self._verify_peer, peer))
            for peer in (*contest.peers, contest.earlier)
            if isinstance(peer, RecipePeer)
        }
        self.jobs = [self._own, *self._of_peers.values()]

    def _verify_own(self, worker: DeviceWorker) -> None:
        worker.call(verify_shape, self._program, self._method.time_limit, self._folder)
        if compiled := [p for p in self._peers if isinstance(p, TorchPeer) and p.compiled]:
            with contextlib.suppress(KbuildError):  # the process that times reports it
                plan = self._program.plan
                worker.call(_compile_ahead, plan, compiled, self._method, self._folder)

    def _verify_peer(self, peer: RecipePeer, worker: DeviceWorker) -> None:
        worker.call(verify_shape, peer.program, self._method.time_limit, None)

    def _judged(self, peer: RecipePeer) -> RecipePeer | KbuildError:
        return self._of_peers[id(peer)].error or replace(peer, is_verified=True)

    def checked_contest(self) -> Contest:
        contest = self._contest
        if self._own.error:
            return Contest(replace(contest.trial, error=self._own.error))
        peers: list[Peer] = []
        unprepared = list(contest.unprepared)
        for peer in self._peers:
            judged = self._judged(peer) if isinstance(peer, RecipePeer) else peer
            if isinstance(judged, KbuildError):
                unprepared.append(PeerTiming(peer.name, error=judged))
            else:
                peers.append(judged)
        earlier = contest.earlier
        if isinstance(earlier, RecipePeer):
            earlier = self._judged(earlier)
        inputs = partial(timing_inputs, self._folder)
        return Contest(contest.trial, peers, unprepared, earlier, inputs)


def check_contests(
    contests: Sequence[Contest],
    processes: Processes,
    method: TimingMethod,
    folder: Path,
    show: Callable[[int, int], None],
) -> list[Contest]:
    """Return each contest as verified, or with its error. `folder` must last until it is timed."""
    checks = {
        index: _ShapeCheck(contest, contest.trial.program, method, folder / str(index))
        for index, contest in enumerate(contests)
        if contest.trial.program
    }
    jobs = [job for check in checks.values() for job in check.jobs]
    main = processes.main
    memories = [_MEMORY_SHARE * free for free in (available_memory(), main.call(_free_bytes))]
    most = processes.most or min(len(os.sched_getaffinity(0)), _USUAL_PROCESSES)
    count = int(min(most, len(jobs), 1 + min(memories) / (4 * _PROCESS_BYTES)))
    host_bytes, device_bytes = (memory - (count - 1) * _PROCESS_BYTES for memory in memories)
    of_torch = [peer for each in contests for peer in each.peers if isinstance(peer, TorchPeer)]

    def import_torch_meanwhile() -> None:
        if of_torch:
            main.call(preload_torch, any(peer.compiled for peer in of_torch))

    helpers = [processes.another() for _ in range(count - 1)]
    queue = JobQueue(jobs, host_bytes, device_bytes)
    run_jobs(jobs, queue, main, helpers, import_torch_meanwhile, show)
    return [
        checks[index].checked_contest() if index in checks else contest
        for index, contest in enumerate(contests)
    ]

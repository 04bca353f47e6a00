"""A stand-in for the GPU, so that the tuner and the gate are tested where there is none.

Kernels really run, on the CPU device. Their times are whatever the test's `cost` says.
"""

import contextlib
import copy
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kbuild.device.cpu import CpuDevice
from kbuild.device.monitor import Clocks
from kbuild.device.protocol import DeviceInfo, DeviceLost, KernelFault, as_bytes
from kbuild.hardware.target import CARDS

_BITS = 32  # of an address, below the number of its allocation


def _in_process(call):
    return SimpleNamespace(
        call=call, **dict.fromkeys(("prepare", "close", "kill"), lambda *a: None)
    )


class SimulatedGpu:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.become("Simulated H100")
        self.cost = lambda plan: 1000.0
        self.noise, self._draw = 0.001, random.Random(0)
        self.clocks = Clocks(1980, 2619)
        self.monitor = SimpleNamespace(read=lambda: self.clocks, driver_version=lambda: "580.0")
        self.opened = []  # each plan that was verified
        self._cpu, self._memory, self._count = CpuDevice(), {}, 0
        self._captured, self._elapsed = None, 0.0
        here = _in_process(lambda function, *args: function(*args))
        monkeypatch.setattr("kbuild.device.worker.Worker", lambda: here)
        monkeypatch.setattr("kbuild.device.worker.gpu_present", lambda: True)
        devices = {"cuda": self, "cpu": self._cpu}
        monkeypatch.setattr("kbuild.device.worker.open_device", devices.get)
        monkeypatch.setattr("kbuild.measure.bench.ceilings._STREAM_BYTES", 1 << 16)
        monkeypatch.setattr("kbuild.measure.bench.timing._MOST_CALLS", 4)
        monkeypatch.setattr("kbuild.measure.tune.runner._STANDS", [])

    def become(self, name, like="H100"):
        self.target = replace(CARDS[like], name=name, l2_bytes=1 << 12)
        self.info = DeviceInfo("cuda", name, self.target)

    def become_several(self, *names):
        """A card for each name. A worker sees the one that its environment picks."""
        cards, patch, turn = [copy.copy(self) for _ in names], self._monkeypatch, threading.Lock()
        for card, name in zip(cards, names, strict=True):
            card.become(name)
            card.info = replace(card.info, visible=len(names))
            card.opened, card._memory = [], {}

        def worker(environment=None):
            card, stands = cards[int((environment or {}).get("CUDA_VISIBLE_DEVICES", 0))], []

            def call(function, *args):
                with turn:  # what is a process's own is swapped in
                    patch.setattr("kbuild.device.worker.open_device", lambda kind: card)
                    patch.setattr("kbuild.measure.tune.runner._STANDS", stands)
                    return function(*args)

            return _in_process(call)

        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr("kbuild.device.worker.Worker", worker)
        patch.setattr("kbuild.device.pool.Worker", worker)
        return cards

    def scope(self):
        return contextlib.ExitStack()

    def allocate(self, scope, nbytes):
        self._count += 1
        self._memory[self._count] = np.zeros(nbytes, np.uint8)
        scope.callback(self._memory.pop, self._count)
        return self._count << _BITS

    def _view(self, address, nbytes):
        view = self._memory[address >> _BITS][address % (1 << _BITS) :][:nbytes]
        assert view.size == nbytes
        return view

    def free_bytes(self):
        return 1 << 30

    def upload(self, address, data):
        self._view(address, data.size)[:] = data

    def download(self, address, nbytes):
        return self._view(address, nbytes).copy()

    def fill(self, address, nbytes, byte):
        self._view(address, nbytes)[:] = byte

    def copy(self, destination, source, nbytes):
        self.upload(destination, self._view(source, nbytes))

    def wait(self, time_limit):
        """Everything has already run."""

    def enqueue(self, program, addresses, time_limit=5):
        plan = program.plan
        if plan.config.recipe.name.startswith("ceiling"):
            if self._captured is not None:
                self._captured.append((plan.flops or 20 * plan.bytes_moved) / 60e6)
        elif self._captured is not None:
            self._captured.append(self.cost(plan))
        else:
            self._execute(program, addresses, time_limit)

    def _execute(self, program, addresses, time_limit):
        buffers = program.plan.buffers
        views = {name: self._view(addresses[name], b.nbytes) for name, b in buffers.items()}
        with self._cpu.open(program) as session:
            for name, buffer in buffers.items():
                session.write(name, views[name].view(buffer.dtype.numpy).reshape(buffer.shape))
            try:
                session.run(time_limit)
            except DeviceLost:
                raise
            except KernelFault as fault:
                raise DeviceLost(fault.message) from None
            for name, view in views.items():
                view[:] = session.read(name).reshape(-1).view(np.uint8)

    def capture(self, scope, enqueue):
        self._captured = []
        enqueue()
        total, self._captured = sum(self._captured), None

        def replay():
            self._elapsed += total * self._draw.lognormvariate(0, self.noise)

        return replay

    def time_us(self, enqueue, time_limit):
        self._elapsed = 0.0
        enqueue()
        return self._elapsed

    @contextlib.contextmanager
    def open(self, program):
        self.opened.append(program.plan)
        with self.scope() as scope:
            yield _Session(self, scope, program)


class _Session:
    def __init__(self, gpu, scope, program):
        self._gpu, self._program, self._buffers = gpu, program, program.plan.buffers
        self.addresses = {name: gpu.allocate(scope, b.nbytes) for name, b in self._buffers.items()}

    def write(self, name, array):
        buffer = self._buffers[name]
        self._gpu.upload(self.addresses[name], as_bytes(array, buffer.dtype.numpy, buffer.shape))

    def read(self, name):
        buffer = self._buffers[name]
        data = self._gpu.download(self.addresses[name], buffer.nbytes)
        return data.view(buffer.dtype.numpy).reshape(buffer.shape)

    def poison(self, names, byte):
        for name in names:
            self._gpu.fill(self.addresses[name], self._buffers[name].nbytes, byte)

    def run(self, time_limit):
        self._gpu.enqueue(self._program, self.addresses, time_limit)

"""A machine with simulated GPUs, so that the tuner and the gate are tested where there is none.

Kernels really run, on the CPU device. Their times are whatever the test's `cost` says.
"""

import contextlib
import copy
import random
import threading
from dataclasses import replace

import numpy as np

from kbuild.device.cpu import CpuDevice
from kbuild.device.guarded_session import open_session
from kbuild.device.monitor import Clocks
from kbuild.device.protocol import (
    DeviceInfo,
    DeviceLost,
    KernelFault,
    LostToMisalignedAccess,
    MisalignedAccess,
)
from kbuild.hardware.target import CARDS

_OFFSET_BITS = 32  # of an address. The bits above them number its allocation.


class InProcess:
    """A DeviceProcess that is this process."""

    _turn = threading.Lock()  # the simulated GPUs share one CPU device

    def __init__(self, device):
        self._device = device

    def call(self, function, args, kwargs):
        with self._turn:
            return function(self._device, *args, **kwargs)

    def open_ahead(self):
        pass

    close = kill = open_ahead


class SimulatedGpu:
    """A TimingDevice, and also the Machine that has it."""

    def __init__(self):
        self.become("Simulated H100")
        self.cost = lambda plan: 1000.0
        self.noise = 0.001
        self.reported_clocks = Clocks(1980, 2619)
        self.ran = []  # each plan whose kernels were executed
        self.timed = []  # each call that a graph has captured: its plan, and its buffers' addresses
        self._cards = [self]
        self._cpu = CpuDevice()
        self._draw = random.Random(0)
        self._memory = {}
        self._allocations = 0
        self._pending = []
        self._captured = None
        self._elapsed = 0.0

    def become(self, name, like="H100"):
        self.target = replace(CARDS[like], name=name, l2_bytes=1 << 12)
        self.info = DeviceInfo("cuda", name, self.target)

    def become_several(self, *names):
        """Give the machine a card for each name, and return those."""
        self._cards = [copy.copy(self) for _ in names]
        for card, name in zip(self._cards, names, strict=True):
            card.become(name)
            card.info = replace(card.info, visible=len(names))
            card.ran, card._memory, card._pending = [], {}, []
        return self._cards

    def has_gpu(self):
        return True

    def process(self, kind, index):
        return InProcess(self._cards[index] if kind == "cuda" else self._cpu)

    def open(self, program):
        return open_session(self, program)

    def scope(self):
        return contextlib.ExitStack()

    def allocate(self, scope, nbytes):
        self._allocations += 1
        self._memory[self._allocations] = np.zeros(nbytes, np.uint8)
        scope.callback(self._memory.pop, self._allocations)
        return self._allocations << _OFFSET_BITS

    def _view(self, address, nbytes):
        self.wait(5)
        view = self._memory[address >> _OFFSET_BITS][address % (1 << _OFFSET_BITS) :][:nbytes]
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

    def load(self, scope, program):
        return _Loaded(self, program)

    def _enqueue(self, program, addresses):
        plan = program.plan
        is_ceiling = plan.config.recipe.name.startswith("ceiling")
        if self._captured is None:
            if not is_ceiling:
                self._pending.append((program, addresses))
        elif is_ceiling:
            self._captured.append((plan.flops or 20 * plan.bytes_moved) / 60e6)
        else:
            self.timed.append((plan, addresses))
            self._captured.append(self.cost(plan))

    def wait(self, time_limit, stream=None):
        pending, self._pending = self._pending, []
        for program, addresses in pending:
            self._execute(program, addresses, time_limit)

    def _execute(self, program, addresses, time_limit):
        buffers = program.plan.buffers
        if program.plan.config.recipe.name != "fingerprint":
            self.ran.append(program.plan)
        views = {name: self._view(addresses[name], b.nbytes) for name, b in buffers.items()}
        with self._cpu.open(program) as session:
            for name, buffer in buffers.items():
                session.write(name, buffer.from_bytes(views[name]))
            try:
                session.run(time_limit)
            except DeviceLost:
                raise
            except MisalignedAccess as fault:
                raise LostToMisalignedAccess(fault.message) from None
            except KernelFault as fault:
                raise DeviceLost(fault.message) from None
            for name, view in views.items():
                buffers[name].from_bytes(view)[...] = session.read(name)

    def capture(self, scope, enqueue):
        self._captured = []
        try:
            enqueue()
            total = sum(self._captured)
        finally:
            self._captured = None

        def replay():
            self._elapsed += total * self._draw.lognormvariate(0, self.noise)

        return replay

    def time_us(self, enqueue, time_limit):
        self._elapsed = 0.0
        enqueue()
        return self._elapsed

    def clocks(self):
        return self.reported_clocks

    def driver_version(self):
        return "580.0"


class _Loaded:
    def __init__(self, gpu, program):
        self._gpu = gpu
        self._program = program

    def for_other_case(self, program):
        assert program.work.image == self._program.work.image
        return _Loaded(self._gpu, program)

    def enqueue(self, addresses):
        self._gpu._enqueue(self._program, addresses)

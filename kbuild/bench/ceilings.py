"""The card's ceilings, measured by plain kernels in the same run and by the same method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbuild import shipped
from kbuild.bench.rig import L2_MULTIPLE, Method, Rig, enter
from kbuild.build import Builder
from kbuild.config import configure
from kbuild.device.program import Program, bind
from kbuild.device.remote import Remote
from kbuild.plan import Plan, make_plan
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.target import Arch, Target
from kbuild.verify.data import make_inputs

if TYPE_CHECKING:
    from kbuild.device.cuda import CudaDevice

_STREAM_BYTES = 1 << 30
_ROUNDS = 8192


@dataclass(frozen=True)
class Floor:
    """The least time that the card needs for a plan."""

    memory_us: float
    arithmetic_us: float | None  # None without `flops`, or without a ceiling for the dtype

    @property
    def us(self) -> float:
        return max(self.memory_us, self.arithmetic_us or 0.0)


class Ceilings:
    def __init__(self, remote: Remote, builder: Builder, target: Target, project: Project) -> None:
        self._remote, self._builder, self._target = remote, builder, target
        self._project = Project(cache=project.cache)
        self.rates: dict[str, float] = {}  # bytes or operations in a microsecond
        self.sweep = self._program("read", {}, n=L2_MULTIPLE * target.l2_bytes // 4)

    def _program(self, name: str, choices: dict[str, str], **case: int) -> Program:
        recipe = load_recipe(shipped.RECIPES / "ceilings" / f"{name}.toml", self._project)
        arch = self._target.arch
        config = configure(recipe, choices, Arch(90, "a") if arch.number == 90 else arch)
        return bind(make_plan(config, case, self._target), self._builder.build_one(config))

    def _rate(self, name: str) -> float:
        if name not in self.rates:
            if name in ("read", "copy"):
                program = self._program(name, {}, n=_STREAM_BYTES // 4)
            else:
                program = self._program("arithmetic", {"T": name}, rounds=_ROUNDS)
            method = Method(self.sweep, warm=program.plan.flops is not None, max_seconds=0.5)
            work = program.plan.flops or program.plan.bytes_moved
            self.rates[name] = work / self._remote.call(_time_us, program, method)
        return self.rates[name]

    def floor(self, plan: Plan) -> Floor:
        read, written = (sum(b.nbytes for b in side) for side in (plan.inputs, plan.outputs))
        paired = 2 * min(read, written)
        memory_us = (read + written - paired) / self._rate("read")
        if 100 * paired > read + written:
            memory_us += paired / self._rate("copy")
        else:
            memory_us += paired / self._rate("read")
        floats = [buffer.dtype for buffer in plan.inputs if buffer.dtype.kind == "float"]
        dtype = max(floats, key=lambda dtype: dtype.size, default=None)
        # The fastest tensor instructions of sm_100 to sm_119 are not among those measured.
        is_unknown = dtype is None or (dtype.size == 2 and 100 <= self._target.arch.number < 120)
        if not plan.flops or dtype is None or is_unknown:
            return Floor(memory_us, None)
        return Floor(memory_us, plan.flops / self._rate(dtype.name))


def _time_us(device: CudaDevice, program: Program, method: Method) -> float:
    with device.scope() as scope:
        rig = Rig(device, scope, program.plan, make_inputs(program.plan, 0, "normal"), method)
        contender = enter(rig, program)
        return rig.race([contender])[0].median_us

"""How many blocks of a kernel an SM holds, what limits that, and what would raise it.

The planner passes Terms through `occupancy`, `step_for`, `percent_for` and the classes' formulas,
so those make their choices with `select`, `minimum` and `maximum`, and not with `if`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from kbuild.base.record import record
from kbuild.base.terms import Formula, maximum, minimum, product, select
from kbuild.hardware.target import Target
from kbuild.runtime.rounding import cdiv, round_up

if TYPE_CHECKING:
    from kbuild.runtime.work import KernelFunction, Launch, LaunchConfig

RESERVED_SHARED = 1024  # bytes that the driver adds to each block's shared memory
PARTITIONS = 4  # of an SM. Each has a quarter of its registers, and runs whole warps.
SHARED_UNIT = 128  # a block's shared memory is allocated in units of this many bytes
REGISTER_UNIT = 8  # and a thread's registers in units of this many
STEPS_KB = (8, 16, 32, 64, 100, 132, 164, 196, 228)


def steps(target: Target) -> list[int]:
    """Return the sizes that an SM can give to shared memory. The rest is its L1 cache."""
    return [kb << 10 for kb in STEPS_KB if kb << 10 < target.shared_per_sm] + [target.shared_per_sm]


def step_for(nbytes: int, target: Target) -> int:
    """Return the least step that holds `nbytes`, or else the largest."""
    step = target.shared_per_sm
    for kb in reversed(STEPS_KB):
        step = select(nbytes <= kb << 10, kb << 10, step)
    return cast(int, minimum(step, target.shared_per_sm))


def percent_for(nbytes: int, target: Target) -> int:
    """Return the least carveout whose step holds `nbytes`."""
    too_small = max((kb << 10 for kb in STEPS_KB if kb << 10 < nbytes), default=-1)
    return cdiv(100 * (too_small + 1), target.shared_per_sm)


def share_of(percent: int, target: Target) -> int:
    return percent * target.shared_per_sm // 100


@record
class BlockResources:
    """What one block needs."""

    threads: int
    registers: int  # for each thread
    shared_bytes: int  # static and dynamic
    carveout: int | None = None  # a percentage
    barriers: int = 0

    @classmethod
    def of(cls, function: KernelFunction, launch: LaunchConfig[Formula]) -> BlockResources:
        return cls(
            product(*launch.block),
            function.registers,
            function.static_smem + launch.smem,
            launch.carveout,
            function.barriers,
        )

    @property
    def warps(self) -> int:
        return cdiv(self.threads, 32)

    @property
    def warp_registers(self) -> int:
        return 32 * round_up(max(self.registers, 1), REGISTER_UNIT)

    @property
    def allocated_registers(self) -> int:
        """What the block takes from an SM, whose partitions each hold as many of its warps."""
        return self.warp_registers * round_up(self.warps, PARTITIONS)

    @property
    def allocated_shared(self) -> int:
        return round_up(self.shared_bytes + RESERVED_SHARED, SHARED_UNIT)


@record
class Occupancy:
    resources: BlockResources
    target: Target
    limits: dict[str, int]  # the blocks that each of registers, shared, warps and blocks allows

    @property
    def blocks(self) -> int:
        return cast(int, minimum(*self.limits.values()))

    @property
    def limited_by(self) -> list[str]:
        return [name for name, limit in self.limits.items() if limit == self.blocks]

    @property
    def warps(self) -> int:
        return self.blocks * self.resources.warps

    @property
    def share(self) -> float:
        return 32 * self.warps / self.target.threads_per_sm

    @property
    def step(self) -> int:
        """The step that the carveout names, or else the least that holds all the blocks."""
        asked = share_of(self.resources.carveout or 0, self.target)
        needed = max(self.blocks, 1) * self.resources.allocated_shared
        return step_for(max(asked, needed), self.target)

    def resident(self, cluster: int = 1) -> int:
        """Return the blocks that the GPU holds. A cluster stays in a GPC, so fewer may fit."""
        return self.blocks * self.target.sms // cluster * cluster


def occupancy(resources: BlockResources, target: Target) -> Occupancy:
    warps_per_partition = target.registers_per_sm // PARTITIONS // resources.warp_registers
    shared = target.shared_per_sm
    if resources.carveout is not None:
        asked = maximum(share_of(resources.carveout, target), resources.allocated_shared)
        shared = step_for(asked, target)
    blocks = target.blocks_per_sm
    if resources.barriers:
        # From sm_90 on, an SM has one named barrier for each block slot, or two if it has 32.
        barriers = blocks * select(blocks == 32, 2, 1)
        fewer = minimum(blocks, barriers // resources.barriers)
        blocks = select(target.arch.number >= 90, fewer, blocks)
    limits = {
        "registers": PARTITIONS * warps_per_partition // resources.warps,
        "shared": shared // resources.allocated_shared,
        "warps": target.threads_per_sm // 32 // resources.warps,
        "blocks": blocks,
    }
    return Occupancy(resources, target, limits)


def launch_occupancy(launch: Launch, target: Target) -> Occupancy:
    return occupancy(BlockResources.of(launch.function, launch), target)


@record
class Waves:
    count: float  # the grid over what is resident at once
    last_blocks: int
    idle: float  # of the block slots in the last wave
    idle_sms: int  # in the last wave


def waves(found: Occupancy, grid: int, cluster: int = 1) -> Waves:
    resident = max(found.resident(cluster), 1)
    last = (grid - 1) % resident + 1
    return Waves(grid / resident, last, 1 - last / resident, max(found.target.sms - last, 0))


@record
class Advice:
    change: str
    effect: str


def advise(found: Occupancy, grid: int) -> list[Advice]:
    """Return the changes that would help, the smallest first."""
    sms = found.target.sms
    if grid < 0.9 * sms:
        return [Advice(f"a grid of at least {sms} blocks", f"now {sms - grid} SMs get none")]
    if grid <= found.resident():
        return []
    ranked = sorted(_changes(found), key=lambda change: change.size)
    advice = [
        Advice(text, f"{better.blocks} block(s) and {better.warps} warps for each SM")
        for _, text, better in ranked
    ]
    tail = waves(found, grid)
    if tail.count < 4 and tail.idle > 0.5:
        change = f"a grid of {grid - tail.last_blocks} blocks, not {grid}"
        advice.append(Advice(change, f"no last wave that is {tail.idle:.0%} idle"))
    return advice


class _Change(NamedTuple):
    size: float  # as a share of the amount that it changes
    text: str
    result: Occupancy


def _changes(found: Occupancy) -> Iterator[_Change]:
    """Yield each way to get more warps on an SM."""
    if change := _fewer_resources(found):
        yield change
    if change := _another_block_size(found):
        yield change


def _fewer_resources(found: Occupancy) -> _Change | None:
    """Return the cuts to registers and shared memory that make room for one more block."""
    now, target = found.resources, found.target
    wanted = found.blocks + 1
    texts = []
    size = 0.0
    eased = now
    if "registers" in found.limited_by:
        per_warp = target.registers_per_sm // PARTITIONS // cdiv(wanted * now.warps, PARTITIONS)
        eased = replace(eased, registers=per_warp // 32 // REGISTER_UNIT * REGISTER_UNIT)
        texts.append(f"{eased.registers} registers, not {now.registers}")
        size += 1 - eased.registers / now.registers
    if "shared" in found.limited_by and wanted * now.allocated_shared <= target.shared_per_sm:
        eased = replace(eased, carveout=percent_for(wanted * now.allocated_shared, target))
        texts.append(f"a carveout of {eased.carveout}%, not {now.carveout}%")
    elif "shared" in found.limited_by:
        room = target.shared_per_sm // wanted // SHARED_UNIT * SHARED_UNIT - RESERVED_SHARED
        eased = replace(eased, shared_bytes=max(room, 0), carveout=None)
        texts.append(f"{eased.shared_bytes} bytes of shared memory, not {now.shared_bytes}")
        if now.carveout is not None and found.step < target.shared_per_sm:
            texts.append("the default carveout")
        size += 1 - room / now.shared_bytes
    better = occupancy(eased, target)
    return _Change(size, " and ".join(texts), better) if better.blocks >= wanted else None


def _another_block_size(found: Occupancy) -> _Change | None:
    """Return the nearest block size that gains a quarter more warps, or a block's worth."""
    now = found.resources
    enough = min(1.25 * found.warps, found.warps + now.warps)
    sizes = range(32, found.target.threads_per_block + 1, 32)
    for threads in sorted(sizes, key=lambda size: abs(size - now.threads)):
        better = occupancy(replace(now, threads=threads), found.target)
        if better.warps >= enough > found.warps:
            text = f"blocks of {threads} threads, not {now.threads}"
            if now.shared_bytes:
                text += ", with the same shared memory"
            return _Change(abs(threads - now.threads) / now.threads, text, better)
    return None

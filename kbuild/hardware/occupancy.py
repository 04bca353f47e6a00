"""How many blocks of a kernel an SM holds, what limits that, and what would raise it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kbuild.hardware.target import Target
from kbuild.runtime.rounding import cdiv, round_up

RESERVED_SHARED = 1024  # for each block, by the driver
PARTITIONS = 4  # of an SM. Each has a quarter of its registers, and whole warps.
SHARED_UNIT, REGISTER_UNIT = 128, 8
STEPS_KB = (8, 16, 32, 64, 100, 132, 164, 196, 228)


def steps(target: Target) -> list[int]:
    """The sizes that an SM can give to shared memory. The rest is its L1 cache."""
    return [kb << 10 for kb in STEPS_KB if kb << 10 < target.shared_per_sm] + [target.shared_per_sm]


def step_for(nbytes: int, target: Target) -> int:
    return next((step for step in steps(target) if step >= nbytes), target.shared_per_sm)


def percent_for(nbytes: int, target: Target) -> int:
    """The least carveout whose step holds `nbytes`."""
    return next(p for p in range(101) if step_for(share_of(p, target), target) >= nbytes)


def share_of(percent: int, target: Target) -> int:
    return percent * target.shared_per_sm // 100


def warp_registers(thread_registers: int) -> int:
    return 32 * round_up(max(thread_registers, 1), REGISTER_UNIT)


@dataclass(frozen=True)
class BlockResources:
    """What one block needs."""

    threads: int
    registers: int  # for each thread
    shared_bytes: int  # static and dynamic
    carveout: int | None = None  # a percentage
    barriers: int = 0

    @property
    def warps(self) -> int:
        return cdiv(self.threads, 32)

    @property
    def warp_registers(self) -> int:
        return warp_registers(self.registers)

    @property
    def allocated_shared(self) -> int:
        return round_up(self.shared_bytes + RESERVED_SHARED, SHARED_UNIT)


@dataclass(frozen=True)
class Occupancy:
    demand: BlockResources
    target: Target
    limits: dict[str, int]  # the blocks that each of registers, shared, warps and blocks allows

    @property
    def blocks(self) -> int:
        return min(self.limits.values())

    @property
    def limited_by(self) -> list[str]:
        return [name for name, limit in self.limits.items() if limit == self.blocks]

    @property
    def warps(self) -> int:
        return self.blocks * self.demand.warps

    @property
    def share(self) -> float:
        return 32 * self.warps / self.target.threads_per_sm

    @property
    def step(self) -> int:
        """The step that the carveout names, or else the least that holds all the blocks."""
        demand = self.demand
        asked = share_of(demand.carveout or 0, self.target)
        return step_for(max(asked, max(self.blocks, 1) * demand.allocated_shared), self.target)

    def resident(self, cluster: int = 1) -> int:
        """Blocks on the whole GPU at once. A cluster stays within a GPC, so fewer may fit."""
        return self.blocks * self.target.sms // cluster * cluster


def occupancy(demand: BlockResources, target: Target) -> Occupancy:
    per_partition = target.registers_per_sm // PARTITIONS // demand.warp_registers
    shared = target.shared_per_sm
    if demand.carveout is not None:
        shared = step_for(max(share_of(demand.carveout, target), demand.allocated_shared), target)
    blocks = target.blocks_per_sm
    if demand.barriers and target.arch.number >= 90:  # named barriers come with the block slots
        blocks = min(blocks, blocks * (2 if blocks == 32 else 1) // demand.barriers)
    limits = {
        "registers": PARTITIONS * per_partition // demand.warps,
        "shared": shared // demand.allocated_shared,
        "warps": target.threads_per_sm // 32 // demand.warps,
        "blocks": blocks,
    }
    return Occupancy(demand, target, limits)


@dataclass(frozen=True)
class Waves:
    count: float  # the grid over what is resident at once
    last_blocks: int
    idle: float  # of the block slots in the last wave
    idle_sms: int  # in the last wave


def waves(found: Occupancy, grid: int, cluster: int = 1) -> Waves:
    resident = max(found.resident(cluster), 1)
    last = (grid - 1) % resident + 1
    return Waves(grid / resident, last, 1 - last / resident, max(found.target.sms - last, 0))


@dataclass(frozen=True)
class Advice:
    change: str
    effect: str

    def __str__(self) -> str:
        return f"{self.change}: {self.effect}"


def advise(found: Occupancy, grid: int) -> list[Advice]:
    """The changes that would help, the nearest first."""
    sms = found.target.sms
    if grid < 0.9 * sms:
        return [Advice(f"a grid of at least {sms} blocks", f"now {sms - grid} SMs get none")]
    if grid <= found.resident():
        return []
    ranked = sorted(_changes(found), key=lambda change: change[0])
    advice = [
        Advice(text, f"{better.blocks} block(s) and {better.warps} warps for each SM")
        for _, text, better in ranked
    ]
    tail = waves(found, grid)
    if tail.count < 4 and tail.idle > 0.5:
        change = f"a grid of {grid - tail.last_blocks} blocks, not {grid}"
        advice.append(Advice(change, f"no last wave that is {tail.idle:.0%} idle"))
    return advice


def _changes(found: Occupancy) -> Iterator[tuple[float, str, Occupancy]]:
    """Each way to more warps, with the size of the change as a share of what it changes."""
    demand, target, wanted = found.demand, found.target, found.blocks + 1
    texts, cost, eased = [], 0.0, demand
    if "registers" in found.limited_by:
        each = target.registers_per_sm // PARTITIONS // cdiv(wanted * demand.warps, PARTITIONS)
        eased = replace(eased, registers=each // 32 // REGISTER_UNIT * REGISTER_UNIT)
        texts.append(f"{eased.registers} registers, not {demand.registers}")
        cost += 1 - eased.registers / demand.registers
    if "shared" in found.limited_by and wanted * demand.allocated_shared <= target.shared_per_sm:
        eased = replace(eased, carveout=percent_for(wanted * demand.allocated_shared, target))
        texts.append(f"a carveout of {eased.carveout}%, not {demand.carveout}%")
    elif "shared" in found.limited_by:
        room = target.shared_per_sm // wanted // SHARED_UNIT * SHARED_UNIT - RESERVED_SHARED
        eased = replace(eased, shared_bytes=max(room, 0), carveout=None)
        texts.append(f"{eased.shared_bytes} bytes of shared memory, not {demand.shared_bytes}")
        texts += ["the default carveout"] * (
            found.step < target.shared_per_sm and demand.carveout is not None
        )
        cost += 1 - room / demand.shared_bytes
    if (better := occupancy(eased, target)).blocks >= wanted:
        yield cost, " and ".join(texts), better

    sizes = sorted(
        range(32, target.threads_per_block + 1, 32), key=lambda n: abs(n - demand.threads)
    )
    for threads in sizes:
        better = occupancy(replace(demand, threads=threads), target)
        if better.warps >= min(1.25 * found.warps, found.warps + demand.warps) > found.warps:
            text = f"blocks of {threads} threads, not {demand.threads}, with the same shared memory"
            text = text if demand.shared_bytes else text.rpartition(",")[0]
            yield abs(threads - demand.threads) / demand.threads, text, better
            break

"""Whether a kernel's blocks can start on an SM that holds another kernel's.

An SM divides its memory between L1 and shared memory only while it is idle. The first kernel sets
the division, and a second starts beside it only if it accepts that. The driver's rules are not
documented: these were fitted on an H100, to tests/support/recorded/sharing-fit.csv.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from kbuild.hardware.occupancy import (
    PARTITIONS,
    RESERVED_SHARED,
    BlockResources,
    occupancy,
    share_of,
    step_for,
)
from kbuild.hardware.target import Target

MEASURED_ARCH = 90
_KB = 1024
_MOST_HEADROOM = 132 * _KB


@dataclass(frozen=True)
class SharedSizes:
    """The sizes of an SM's shared memory that suit a kernel, in bytes.

    Where the model is unsure of a size, a set holds each value that it may have.
    """

    chosen: frozenset[int]  # the size that the kernel sets on an idle SM
    least: int  # the smallest size that it accepts on a busy SM
    most: frozenset[int]  # the largest size that it accepts there


def _sizes_without_shared_memory(blocks: int) -> list[int]:
    """A kernel that uses no shared memory still gets some, and less if few of its blocks fit."""
    if blocks == 1:
        return [8 * _KB]
    return [16 * _KB, 32 * _KB] if blocks <= 4 else [32 * _KB]


def shared_sizes(block: BlockResources, target: Target) -> SharedSizes:
    blocks = occupancy(replace(block, carveout=None), target).blocks
    allocated = block.allocated_shared
    own = allocated - RESERVED_SHARED
    needed = blocks * allocated

    def rounded_up(*sizes: int) -> frozenset[int]:
        return frozenset(step_for(size, target) for size in sizes)

    if block.carveout is None:
        # The kernel insists on room for its full occupancy, and takes about twice that if it can.
        doubled = (2 * needed + 1, needed + blocks * own)
        if own:
            sizes = [max(needed, min(size, _MOST_HEADROOM)) for size in doubled]
        else:
            sizes = _sizes_without_shared_memory(blocks)
        most = rounded_up(target.shared_per_sm)
        return SharedSizes(rounded_up(*sizes), step_for(needed, target), most)
    asked = max(share_of(block.carveout, target), allocated)
    # The percentage counts the kernel's own bytes, and each block's reserved ones come on top.
    sizes = [asked // own * allocated] if own else _sizes_without_shared_memory(blocks)
    chosen = rounded_up(*(max(asked, size) for size in sizes))
    return SharedSizes(chosen, step_for(min(asked, needed), target), chosen)


@dataclass(frozen=True)
class CoresidencyAnswer:
    shares: bool | None  # None if the model cannot tell
    reason: str  # with {first} and {second} in place of the kernels' names


def _kb(sizes: frozenset[int] | int) -> str:
    listed = sorted(sizes) if isinstance(sizes, frozenset) else [sizes]
    return " or ".join(str(size // _KB) for size in listed) + " KB"


def _lacking(first: BlockResources, held: int, second: BlockResources, target: Target) -> str:
    """Name the resource that a block of `second` lacks beside `held` blocks of `first`, if any.

    This holds however the SM divides its memory.
    """
    if held >= occupancy(first, target).limits["blocks"]:
        return "block slots"
    held_warps = held * first.warps
    most_warps = target.threads_per_sm // 32
    if held_warps + second.warps > most_warps:
        return f"warps: {held_warps} + {second.warps} is over {most_warps}"
    shared = held * first.allocated_shared + second.allocated_shared
    if shared > target.shared_per_sm:
        return f"shared memory: {shared} bytes is over {target.shared_per_sm}"
    # Warps are dealt evenly to the partitions, and the odd ones go where there is most room.
    room = target.registers_per_sm // PARTITIONS
    used = max(
        (held_warps + part) // PARTITIONS * first.warp_registers
        + (second.warps + PARTITIONS - 1 - part) // PARTITIONS * second.warp_registers
        for part in range(PARTITIONS)
    )
    if used > room:
        return f"registers: {used} is over the {room} of a quarter of an SM"
    return ""


def predict(
    first: BlockResources, held: int, second: BlockResources, target: Target
) -> CoresidencyAnswer:
    """Predict whether a block of `second` can start on an SM with `held` blocks of `first`."""
    if lack := _lacking(first, held, second, target):
        reason = f"beside {held} block(s) of {{first}}, {{second}} lacks {lack}"
        return CoresidencyAnswer(False, reason)
    if target.arch.number != MEASURED_ARCH:
        reason = (
            f"their resources fit, but the driver's rules are known only for sm_{MEASURED_ARCH}"
        )
        return CoresidencyAnswer(None, reason)
    sizes = shared_sizes(first, target).chosen
    accepted = shared_sizes(second, target)
    together = held * first.allocated_shared + second.allocated_shared
    outcomes = {
        max(accepted.least, together) <= size <= most
        for size, most in itertools.product(sizes, accepted.most)
    }
    reason = f"{{first}} sets the SM to {_kb(sizes)} of shared memory, and "
    if len(outcomes) == 1 and accepted.least <= max(sizes) < together:
        return CoresidencyAnswer(False, reason + f"their blocks need {together} bytes")
    if second.carveout is None:
        reason += f"{{second}} wants at least {_kb(accepted.least)}, for its full occupancy"
    elif accepted.most == {accepted.least}:
        reason += f"{{second}} takes only {_kb(accepted.least)} at {second.carveout}%"
    else:
        span = f"{accepted.least // _KB} to {_kb(accepted.most)}"
        reason += f"{{second}} takes {span} at {second.carveout}%"
    return CoresidencyAnswer(outcomes.pop() if len(outcomes) == 1 else None, reason)

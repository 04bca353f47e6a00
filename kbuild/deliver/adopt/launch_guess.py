"""Guess a launch from the kernel's own text, where the host code does not give one."""

from __future__ import annotations

import re

from tree_sitter import Node

from kbuild.deliver.adopt import kernel_text
from kbuild.deliver.adopt.draft import Input
from kbuild.deliver.adopt.host_statements import HostFrame
from kbuild.deliver.adopt.host_values import is_constant
from kbuild.deliver.adopt.spelling import Speller
from kbuild.deliver.adopt.syntax import expression, text_of
from kbuild.deliver.adopt.terms import TERMS, value_of

GUESSED_BLOCK = 256
_LIKELY_BLOCKS = (64, 128, 256, 512, 1024)  # An array of 32 is mostly one of warps.
GUESSED_SMEM = 48 * 1024
# Scalars with these names probably give the number of threads, in one or two dimensions.
_COUNT = re.compile(r"n|size|count|len|length|total|elements|nthreads|num.*|n_.*")
_PLANES = (("cols", "rows"), ("width", "height"), ("w", "h"), ("n", "m"), ("nx", "ny"))


def block_in_text(speller: Speller, frame: HostFrame, text: str) -> list[str]:
    """Return the block that `blockIdx.x * 16 + threadIdx.x` calls for, if each axis has one."""
    sizes = []
    for axis in "xyz":
        if f"threadIdx.{axis}" not in text:
            break
        index = rf"blockIdx\.{axis} ?\* ?(\w+) ?\+ ?threadIdx\.{axis} ?[;,]"
        steps = [frame.evaluate(expression(each)) for each in set(re.findall(index, text))]
        is_fixed = len(steps) == 1 and is_constant(steps[0])
        sizes.append(speller.spell(steps[0], adds_inputs=False) if is_fixed else None)
    # A kernel that loops in steps of its block may cover more than one item with each thread.
    return [] if "blockDim" in text or not all(sizes) else [each for each in sizes if each]


def guess_block(speller: Speller, frame: HostFrame, text: str) -> list[str]:
    """Return the names of its sizes, so that the grid follows when one of them changes."""
    draft = speller.draft
    sizes = [GUESSED_BLOCK]
    if "threadIdx.y" in text:
        sizes = [8, 8, 4] if "threadIdx.z" in text else [16, 16]
    elif likely := [name for name in draft.params if re.search("(?i)block|thread", name)]:
        return likely[:1]
    elif threads := _threads_of_shared_array(frame, text):
        sizes = [threads]
    names = [draft.new_name(f"threads_{axis}") for axis in "xyz"[: len(sizes)]]
    draft.lets.update(zip(names, map(str, sizes), strict=True))
    return names


def _threads_of_shared_array(frame: HostFrame, text: str) -> int | None:
    """A kernel's shortest array in shared memory may have an element for each thread."""
    extents = re.findall(r"__shared__ [\w: ]+ \w+ ?\[([^\]]+)\] ?;", text)
    values = (frame.evaluate(expression(each)) for each in extents)
    lengths = {value_of(each) for each in values if isinstance(each, TERMS)}
    return next((each for each in _LIKELY_BLOCKS if each in lengths), None)


def guess_grid(
    speller: Speller, frame: HostFrame, bodies: list[Node | None], text: str, block: list[str]
) -> list[str]:
    """`bodies` has the kernel's, and then those of the functions that it calls. `text` has all."""
    used = [axis for axis in "xyz" if f"blockIdx.{axis}" in text]
    if not used and not re.search("blockIdx|this_grid|group_index", text):
        return ["1"]
    last = "xyz".index(used[-1]) if used else 0
    axes = zip("xyz"[: last + 1], [*block, "1", "1"], strict=False)
    return [
        _guess_blocks(speller, frame, bodies, axis, threads) if axis in used or not used else "1"
        for axis, threads in axes
    ]


def _guess_blocks(
    speller: Speller, frame: HostFrame, bodies: list[Node | None], axis: str, threads: str
) -> str:
    """Cover the bound that the kernel checks its index against, as in `if (i < n)`."""
    draft = speller.draft
    if axis != "x" and re.search(
        rf"blockIdx.{axis} ?\* ?gridDim|gridDim.. ?\* ?blockIdx.{axis}", text_of(bodies[0])
    ):
        return "1"  # The kernel folds this axis into the first.
    # A helper's parameters mostly have the names of the kernel's.
    bounds = [kernel_text.index_bound(body, axis) for body in bodies]
    for node, is_per_thread in bounds:
        value = frame.evaluate(node)
        is_whole = isinstance(value, TERMS) and not frame.is_float(value)
        if is_whole and (bound := speller.spell(value, adds_inputs=False)):
            return f"cdiv({bound}, {threads})" if is_per_thread else bound
    is_per_thread = bounds[0][1]
    integers = {name.lower(): name for name in (*draft.inputs, *draft.lets)}
    plane = next((pair for pair in _PLANES if integers.keys() >= set(pair)), ())
    counts = plane or [name for name in integers if _COUNT.fullmatch(name)][:1]
    if not is_per_thread and len(plane) == 2 and axis == "x":
        return integers[plane[1]]
    if not is_per_thread or not counts or axis != "x":
        name = draft.new_name(f"blocks_{axis}")
        draft.inputs[name] = Input()
        return name
    return f"cdiv({' * '.join(integers[name] for name in counts)}, {threads})"

"""The wmma instructions.

PTX leaves the layout of their fragments open, but kernels index fragments all the same. These are
the layouts that ptxas gives them: a product is two of mma.sync's m16n8, with B as the tall operand
if the shape is m8n32k16.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.build.ptx.syntax import TYPE_BITS
from kbuild.device.emulator.operands import SHARED_SPACES, MemoryWrite, Op, Unsupported, cpp_bool


class _Shape(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def is_swapped(self) -> bool:
        """Whether the hardware computes the transposed product."""
        return self.n > self.m


_SHAPES = {
    f"m{m}n{n}k{k}": _Shape(m, n, k)
    for m, n, k in ((16, 16, 16), (32, 8, 16), (8, 32, 16), (16, 16, 8), (8, 8, 4))
}
# The types of A and B for each k, and then those of C and D.
_INPUT_TYPES = {16: ("f16", "bf16", "s8", "u8"), 8: ("tf32",), 4: ("f64",)}
_ACCUMULATOR_TYPES = {16: ("f16", "f32", "s32"), 8: ("f32",), 4: ("f64",)}


class _Fragment(NamedTuple):
    """The part of a matrix that a lane holds. WmmaLayout, in machine/wmma.hpp, explains it."""

    type: str
    run: int
    blocks: list[tuple[int, int]]
    are_lines_rows: bool
    lines: int
    line_length: int
    registers: int  # An A or B of f16 always has eight, and repeats itself to fill them.

    @property
    def register_type(self) -> str:
        return "f64" if self.type == "f64" else "b32"

    @property
    def distinct_registers(self) -> int:
        return len(self.blocks) * self.run * TYPE_BITS[self.type] // TYPE_BITS[self.register_type]


def _input_fragment(matrix: str, shape: _Shape, ptx_type: str) -> _Fragment:
    if ptx_type not in _INPUT_TYPES[shape.k]:
        raise Unsupported
    run = max(1, 32 // TYPE_BITS[ptx_type])
    lines = shape.m if matrix == "a" else shape.n
    is_tall = (matrix == "b") == shape.is_swapped
    blocks = _blocks(lines, shape.k, run, min(lines, 16) if is_tall else 8)
    registers = 8 if ptx_type == "f16" else len(blocks)
    return _Fragment(ptx_type, run, blocks, matrix == "a", lines, shape.k, registers)


def _accumulator_fragment(shape: _Shape, ptx_type: str) -> _Fragment:
    if ptx_type not in _ACCUMULATOR_TYPES[shape.k]:
        raise Unsupported
    lines, line_length = max(shape.m, shape.n), min(shape.m, shape.n)
    blocks = _blocks(lines, line_length, 2, min(lines, 16))
    registers = len(blocks) * (1 if ptx_type == "f16" else 2)
    return _Fragment(ptx_type, 2, blocks, not shape.is_swapped, lines, line_length, registers)


def _blocks(lines: int, line_length: int, run: int, tile_lines: int) -> list[tuple[int, int]]:
    """List a fragment's blocks in register order. One mma.sync takes `tile_lines` lines."""
    return [
        (tile + line, element)
        for tile in range(0, lines, tile_lines)
        for element in range(0, line_length, 4 * run)
        for line in range(0, tile_lines, 8)
    ]


def _alignment(fragment: _Fragment, is_input_in_shared: bool, are_lines_contiguous: bool) -> int:
    """Return the alignment of the instructions that ptxas moves this fragment with."""
    size = TYPE_BITS[fragment.type] // 8
    if is_input_in_shared and (size == 2 or (size == 1 and are_lines_contiguous)):
        return 16  # It uses ldmatrix.
    if are_lines_contiguous or size == 2:
        return size * fragment.run
    return size


def _load_or_store(op: Op, shape: _Shape, is_load: bool) -> str:
    matrix = op.need("a", "b", "c") if is_load else op.need("d")
    is_input = matrix in ("a", "b")
    if is_input:
        fragment = _input_fragment(matrix, shape, op.type)
    else:
        fragment = _accumulator_fragment(shape, op.type)
    space = op.take(*SHARED_SPACES, "global")
    is_contiguous = (op.need("row", "col") == "row") == fragment.are_lines_rows
    first, second, *optional = op.expect_operands(2, 3)
    registers = op.vector(first if is_load else second, fragment.registers)
    address = op.address(second if is_load else first, space)
    dense_stride = fragment.line_length if is_contiguous else fragment.lines
    stride = op.read(optional[0], "u32") if optional else dense_stride

    size = TYPE_BITS[op.type] // 8
    fields = (  # The fields of a WmmaLayout.
        size,
        fragment.run,
        cpp_bool(is_contiguous),
        _alignment(fragment, is_input and space in SHARED_SPACES, is_contiguous),
        len(fragment.blocks),
        "{" + ", ".join(f"{{{line}, {element}}}" for line, element in fragment.blocks) + "}",
    )
    code = f"static constexpr WmmaLayout layout{{{', '.join(map(str, fields))}}};"
    cpp_type = f"u{TYPE_BITS[fragment.register_type]}"
    if not is_load:
        op.memory_write = MemoryWrite(space, size * fragment.run if is_contiguous else size)
        code += f"const {cpp_type} v[] = {op.read_list(registers, fragment.register_type)};"
        return f"{code}{op.call('wmma_store', 'layout', address, stride, 'v')};"
    count = fragment.distinct_registers
    code += f"{cpp_type} v[{count}]; {op.call('wmma_load', 'layout', address, stride, 'v')};"
    return code + "".join(op.write(each, f"v[{i % count}]") for i, each in enumerate(registers))


def _product_types(op: Op) -> list[str]:
    """Return the types of D, A, B and C. An instruction for f16 names only those of D and C."""
    if len(op.types) == 2:
        return [op.types[0], "f16", "f16", op.types[1]]
    if len(op.types) != 4:
        raise Unsupported
    return op.types


def _halves(values: list[str], half: int) -> list[str]:
    size = len(values) // 2
    return values[half * size : (half + 1) * size]


def _multiply(op: Op, shape: _Shape) -> str:
    op.need("row", "col")  # A fragment's layout does not depend on that of its matrix in memory.
    op.need("row", "col")
    d_type, a_type, b_type, c_type = _product_types(op)
    fragments = (
        _input_fragment("a", shape, a_type),
        _input_fragment("b", shape, b_type),
        _accumulator_fragment(shape, c_type),
    )
    result, *sources = op.expect_operands(4)
    results = op.vector(result, _accumulator_fragment(shape, d_type).registers)
    a, b, c = (
        [
            op.read(register, fragment.register_type)
            for register in op.vector(source, fragment.registers)[: fragment.distinct_registers]
        ]
        for source, fragment in zip(sources, fragments, strict=True)
    )
    if shape.is_swapped:
        a, b, a_type, b_type = b, a, b_type, a_type
    sum_type = d_type if d_type == c_type else "f32"
    if c_type != sum_type:
        c = [f"cvt_float_float<f32, f16, 0>({pair} >> {shift})" for pair in c for shift in (0, 16)]

    if d_type == "f64":
        tiles = [(a, b, c)]
    elif shape.m == shape.n:
        tiles = [(a, _halves(b, half), _halves(c, half)) for half in (0, 1)]
    else:
        tiles = [(_halves(a, half), b, _halves(c, half)) for half in (0, 1)]
    # A product of tf32 is rounded after each half of k.
    steps = 2 if a_type == "tf32" else 1
    flags = op.take_flags(("rn", "rz", "rm", "rp") if d_type == "f64" else ("satfinite",))
    sizes = f"{8 if d_type == 'f64' else 16}, {shape.k // steps}"
    operation = f"mma_in_steps<{steps}, {sizes}, {a_type}, {b_type}, {sum_type}, {flags}>"
    code = ""
    sums = []
    for i, tile in enumerate(tiles):
        lists = ", ".join("{" + ", ".join(values) + "}" for values in tile)
        multiply = op.call("kb_warp_sync", "full_mask", "WarpSync::whole_warp", operation, f"&f{i}")
        code += f"MmaFragments f{i}{{{lists}}}; {multiply};"
        sums += [f"f{i}.accumulators[{j}]" for j in range(len(c) // len(tiles))]

    if d_type != sum_type:
        halves = [f"cvt_float_float<f16, f32, m_rn>({value})" for value in sums]
        sums = [f"pack_halves({halves[i]}, {halves[i + 1]})" for i in range(0, len(halves), 2)]
    return code + "".join(op.write(each, value) for each, value in zip(results, sums, strict=True))


def wmma(op: Op) -> str:
    op.need("sync")
    op.take("aligned")
    shape = _SHAPES[op.need(*_SHAPES)]
    action = op.need("load", "store", "mma")
    if action == "mma":
        return _multiply(op, shape)
    return _load_or_store(op, shape, is_load=action == "load")

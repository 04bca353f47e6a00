"""wmma, movmatrix, and the forms of mma.sync whose operands forms.py cannot make."""

import itertools
from typing import NamedTuple

import numpy as np

from recorded.operands import FLOATS, FP8, noise
from recorded.programs import program, run

THREADS, WORDS = 256, 6144  # WORDS is the size of each pool of operands.
POOLS = ("bits", "near the limit", *FLOATS, *FP8)
SHAPES = {"m16n16k16": (16, 16), "m32n8k16": (32, 8), "m8n32k16": (8, 32)}
HEAD = f"""
using u32 = unsigned; using u64 = unsigned long long;
__global__ void __launch_bounds__({THREADS}) k(const u32* x, u32* y) {{
  __shared__ __align__(128) u32 tile[{WORDS}];
  const int t = threadIdx.x;
  for (int i = t; i < {WORDS}; i += {THREADS}) tile[i] = x[i];
  __syncthreads();
"""


class Registers(NamedTuple):
    type: str
    count: int

    @property
    def cpp(self):
        return ("u64", "l") if self.type == "f64" else ("u32", "r")

    @property
    def pool(self):
        pools = {"tf32": "f32", "s8": "bits", "u8": "bits", "s32": "near the limit"}
        return POOLS.index(pools.get(self.type, self.type))


def pool(name):
    """Each lane of the last warp gets any bits at all, and the others get moderate numbers."""
    bits = np.concatenate([noise("matrices", name, i) for i in range(4)]).view(np.uint32)
    if name == "bits":
        return bits
    if name == "near the limit":  # where a sum saturates
        return bits % 2**17 + np.uint32(2**31 - 2**16)
    dtype = np.dtype((FLOATS | FP8)[name])
    whole = bits.view(f"i{dtype.itemsize}")
    scaled = whole / np.iinfo(whole.dtype).max * 2.0 ** (whole % 7 - 4)
    moderate = scaled.astype(dtype).view(np.uint32)
    if name == "f64":  # Which NaN's payload survives is not specified.
        return moderate
    return np.where(np.arange(WORDS) % THREADS < THREADS - 32, moderate, bits)


def statement(text, result, sources, extra=()):
    """`text` has a {} for each list of registers, and then for each extra operand."""
    numbers = itertools.count()
    lists = [
        "{" + ", ".join(f"%{next(numbers)}" for _ in range(each.count)) + "}"
        for each in ([result] if result else []) + sources
    ]
    code = text.format(*lists, *(f"%{next(numbers)}" for _ in extra))
    inputs, position = [], itertools.count()
    for source in sources:
        cpp, letter = source.cpp
        start = f"(const {cpp}*)(x + {source.pool * WORDS})"
        inputs += [
            f'"{letter}"(({start})[{next(position) * THREADS} + t])' for _ in range(source.count)
        ]
    inputs = ", ".join([*inputs, *extra])
    if not result:
        return f'asm volatile("{code};" :: {inputs} : "memory");'
    cpp, letter = result.cpp
    outputs = ", ".join(f'"={letter}"(d[{i}])' for i in range(result.count))
    return (
        f'{cpp} d[{result.count}]; asm volatile("{code};" : {outputs} : {inputs} : "memory");'
        f"for (int i = 0; i < {result.count}; ++i) (({cpp}*)y)[i * {THREADS} + t] = d[i];"
    )


def factor(kind, lines):
    """The registers of a wmma's A or B."""
    return Registers(
        kind, {"f16": 8, "bf16": lines // 4, "tf32": 4, "f64": 1}.get(kind, lines // 8)
    )


def total(kind):
    return Registers(kind, {"f16": 4, "f64": 2}.get(kind, 8))


def fragments():
    for shape, (m, n) in SHAPES.items():
        for kind in ("f16", "bf16", "s8", "u8"):
            yield from (("a", shape, factor(kind, m)), ("b", shape, factor(kind, n)))
        yield from (("c", shape, total(kind)) for kind in ("f16", "f32", "s32"))
    for shape, kind, accumulator in (("m16n16k8", "tf32", "f32"), ("m8n8k4", "f64", "f64")):
        yield from ((matrix, shape, factor(kind, 0)) for matrix in "ab")
        yield "c", shape, total(accumulator)


def transfers():
    """One warp loads or stores each fragment: with a stride of 48, and with the default one."""
    for (matrix, shape, registers), layout in itertools.product(fragments(), ("row", "col")):
        form = f"sync.aligned.{layout}.{shape}"
        cases = {
            f"wmma.load.{matrix}.{form}.global.{registers.type} {{}}, [{{}}], 48": '"l"(x)',
            f"wmma.load.{matrix}.{form}.shared.{registers.type} {{}}, [{{}}]": (
                '"r"((u32)__cvta_generic_to_shared(tile))'
            ),
        }
        for text, address in cases.items():
            yield text, f"if (t < 32) {{ {statement(text, registers, [], [address])} }}"
        if matrix == "c":
            text = f"wmma.store.d.{form}.{registers.type} [{{1}}], {{0}}, 48"
            yield text, "if (t < 32) " + statement(text, None, [registers], ['"l"(y)'])


def products():
    def case(name, d, *sources):
        return name, statement(name + " {}, {}, {}, {}", d, list(sources))

    layouts = itertools.cycle(("row.col", "col.row", "row.row", "col.col", "row.col"))
    for shape, (m, n) in SHAPES.items():
        for types, kind, d, c in [
            *((f"{d}.{c}", "f16", d, c) for d in ("f16", "f32") for c in ("f16", "f32")),
            ("f32.bf16.bf16.f32", "bf16", "f32", "f32"),
            *(
                (f"s32.{kind}.{kind}.s32{saturates}", kind, "s32", "s32")
                for kind in ("s8", "u8")
                for saturates in ("", ".satfinite")
            ),
        ]:
            name = f"wmma.mma.sync.aligned.{next(layouts)}.{shape}.{types}"
            yield case(name, total(d), factor(kind, m), factor(kind, n), total(c))
    tf32, f64 = factor("tf32", 16), factor("f64", 8)
    name = "wmma.mma.sync.aligned.row.row.m16n16k8.f32.tf32.tf32.f32"
    yield case(name, total("f32"), tf32, tf32, total("f32"))
    for rounding in (".rn", ".rz", ".rm", ".rp"):
        for start in ("wmma.mma.sync.aligned.row.col.m8n8k4", "mma.sync.aligned.m8n8k4.row.col"):
            yield case(f"{start}{rounding}.f64.f64.f64.f64", total("f64"), f64, f64, total("f64"))
    for k, kind, a, b in itertools.product((16, 32), ("f16", "f32"), FP8, FP8):
        sums = Registers(kind, 2 if kind == "f16" else 4)
        name = f"mma.sync.aligned.m16n8k{k}.row.col.{kind}.{a}.{b}.{kind}"
        yield case(name, sums, Registers(a, k // 8), Registers(b, k // 16), sums)
    name, pair = "movmatrix.sync.aligned.m8n8.trans.b16", Registers("bits", 1)
    yield name, statement(name + " %0, %1", pair, [pair])


def run_matrices(remote, folder):
    """What each case leaves in its part of `y`."""
    cases = {text.split()[0]: code for text, code in (*transfers(), *products())}
    size = 8 * THREADS
    body = "".join(f"  {{ {code} }} y += {size};\n" for code in cases.values())
    (folder / "matrices.cu").write_text(HEAD + body + "}\n")
    (folder / "matrices.toml").write_text(
        'source = "matrices.cu"\ncompiler = "nvrtc"\n'
        f'args = ["x: u32[{len(POOLS)}, {WORDS}]", "y: out zero u32[{len(cases)}, {size}]"]\n'
        f"launch = {{ grid = 1, block = {THREADS} }}\n"
    )
    inputs = {"x": np.stack([pool(name) for name in POOLS])}
    (results,) = remote.call(run, program(folder / "matrices.toml", {}, {}), inputs)
    return dict(zip(cases, results, strict=True))

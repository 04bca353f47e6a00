"""Running the compared programs on either device."""

import hashlib
import itertools
from pathlib import Path

import numpy as np

from hardware.forms import FAMILIES
from hardware.operands import THREADS, bits_of, noise, operand
from kbuild.build import Builder
from kbuild.cache.store import Cache
from kbuild.config import configure
from kbuild.device.program import bind
from kbuild.plan import make_plan
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.shipped import RECIPES
from kbuild.target import CARDS, Arch

HERE = Path(__file__).parent
ANSWERS, PROFILE = HERE / "answers.npz", HERE / "profile.json"
SHIPPED = sorted(path.stem for path in RECIPES.glob("*.toml"))
SHAPES = [(3, 70_001), (300, 33), (20_001, 16)]
PATTERNS = [
    {"mode": mode, "stride": stride, "shift": shift}
    for mode, strides in enumerate(
        [(0, 1, 2, 3, 8, 32), (1, 2, 9), (0, 1, 2, 3, 8, 32, 33), (1, 2, 16, 17), (1, 2, 8, 9)]
    )
    for stride, shift in itertools.product(strides, (0, 1) if mode < 2 else (0,))
]


def program(path, choices, case):
    config = configure(load_recipe(path, Project()), choices, Arch(90))
    built = Builder(lambda config: Cache.choose(None, config.recipe.project)).build_one(config)
    return bind(make_plan(config, case, CARDS["H100"]), built)


def run(device, program, inputs):
    with device.open(program) as session:
        for name, array in inputs.items():
            session.write(name, array)
        session.run(60)
        return [session.read(buffer.name) for buffer in program.plan.outputs]


def statement(form, pools, first_result):
    def register(kind):
        return {64: ("l", "u64"), 32: ("r", "unsigned")}.get(bits_of(kind), ("h", "unsigned short"))

    # Each source is loaded at its own width: ptxas 13.0 takes the wrong upper half for a shared
    # bf16x2 atomic whose operand was cut from a 64-bit load.
    count = len(form.results) + len(form.sources)
    code = form.code.replace("CELL", f"%{count}").replace("TILE", f"%{count + 1}")
    declared = "".join(f"{register(kind)[1]} r{i}; " for i, kind in enumerate(form.results))
    results = ", ".join(f'"={register(kind)[0]}"(r{i})' for i, kind in enumerate(form.results))
    sources = "".join(
        '"{}"(*(const volatile {}*)(in + {} * N)), '.format(
            *register(kind), pools.setdefault((kind, i), len(pools))
        )
        for i, kind in enumerate(form.sources)
    )
    stores = "".join(f"out[{first_result + i} * N] = r{i}; " for i in range(len(form.results)))
    return f'{{ {declared}asm volatile("{code}" : {results} : {sources}"l"(cell), "r"(tile) : "memory"); {stores}}}'


def run_family(remote, family, folder):
    """Each form's results, as an array of [result, thread]."""
    forms, pools = FAMILIES[family], {}
    starts = [0, *itertools.accumulate(len(form.results) for form in forms)]
    body = "\n".join(
        statement(form, pools, start) for form, start in zip(forms, starts, strict=False)
    )
    (folder / f"{family}.cu").write_text(
        f"using u64 = unsigned long long; constexpr int N = {THREADS};\n"
        "__global__ void __launch_bounds__(256) k(const volatile u64* in, u64* out, u64* cells) {\n"
        "__shared__ uint4 tiles[256]; const int i = blockIdx.x * 256 + threadIdx.x; in += i, out += i;\n"
        "const u64 cell = __cvta_generic_to_global(cells + i);\n"
        f"const unsigned tile = __cvta_generic_to_shared(tiles + threadIdx.x);\n{body}\n}}\n"
    )
    (folder / f"{family}.toml").write_text(
        f'source = "{family}.cu"\ncompiler = "nvrtc"\nscratch = ["cells: u64[{THREADS}]"]\n'
        f'args = ["x: u64[{len(pools)}, {THREADS}]", "y: out u64[{starts[-1]}, {THREADS}]"]\n'
        f'launch = {{ call = "k(x, y, cells)", grid = {THREADS // 256}, block = 256 }}\n'
    )
    inputs = {"x": np.stack([operand(*key) for key in pools])}
    (results,) = remote.call(run, program(folder / f"{family}.toml", {}, {}), inputs)
    return {
        form.name: results[start:stop]
        for form, start, stop in zip(forms, starts, starts[1:], strict=False)
    }


def run_shipped(remote, name):
    """A digest of each output, for every variant, at shapes that take each kind of schedule."""
    path, found = RECIPES / f"{name}.toml", {}
    recipe = load_recipe(path, Project())
    for dtype, (rows, cols) in itertools.product(recipe.variants["T"], SHAPES):
        made = program(
            path, {"T": dtype}, {"rows": rows, "cols": cols, "n": rows * cols, "a": 1.375}
        )
        inputs = {}
        for buffer in made.plan.inputs:
            pattern = (noise(buffer.name)[:761] >> np.uint64(44)).astype(np.float64) / 2**12 - 128
            inputs[buffer.name] = (
                np.resize(pattern, buffer.shape)
                + np.arange(buffer.size).reshape(buffer.shape) % 13 / 7
            ).astype(buffer.dtype.numpy)
        digest = hashlib.sha256(
            b"".join(array.tobytes() for array in remote.call(run, made, inputs))
        )
        found[f"{name} {dtype} {rows} {cols}"] = np.frombuffer(digest.digest(), np.uint8)
    return found


def profiled():
    """Programs of one launch each, whose sectors and bank conflicts are compared."""
    found = {
        " ".join(f"{k}={v}" for k, v in case.items()): program(HERE / "patterns.toml", {}, case)
        for case in PATTERNS
    }
    found["saxpy"] = program(RECIPES / "saxpy.toml", {}, {"n": 100_003})
    found["row_max"] = program(RECIPES / "row_max.toml", {}, {"rows": 300, "cols": 4096})
    found["row_sum"] = program(RECIPES / "row_sum.toml", {}, {"rows": 1000, "cols": 32})
    found["col_sum"] = program(RECIPES / "col_sum.toml", {}, {"rows": 512, "cols": 4096})
    return found

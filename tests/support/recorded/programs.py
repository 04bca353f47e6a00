"""Running the compared programs on either device."""

import hashlib
import itertools
import re
from pathlib import Path

import numpy as np

from kbuild.base.shipped import RECIPES
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.cases import multiply
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from recorded.forms import FAMILIES
from recorded.operands import FLOATS, FP8, THREADS, bits_of, noise, operand

HERE = Path(__file__).parent
ANSWERS, PROFILE = HERE / "answers.npz", HERE / "profile.json"
# These are made of the same instructions as softmax, rmsnorm, the reductions and the products.
NOT_RECORDED = {
    *("attention", "attention_decode", "attention_softcap", "attention_window", "cache_append"),
    *("adamw", "add_rmsnorm", "add_rmsnorm_fp8", "cross_entropy", "cross_entropy_grad"),
    *("layernorm", "log_softmax", "rope", "swiglu", "gemm_swiglu"),
}
SHIPPED = sorted({path.stem for path in RECIPES.glob("*.toml")} - NOT_RECORDED)
SHAPES = [{"rows": r, "cols": c, "n": r * c} for r, c in [(3, 70_001), (300, 33), (20_001, 16)]]
PRODUCTS = [{"m": 130, "n": 264, "k": 136}, {"m": 20, "n": 67, "k": 1101}]
WGMMA_FORMS = load_recipe(HERE / "wgmma.toml", Project(), SCHEDULES).variants["FORM"]
PATTERNS = [
    {"mode": mode, "stride": stride, "shift": shift}
    for mode, strides in enumerate(
        [(0, 1, 2, 3, 8, 32), (1, 2, 9), (0, 1, 2, 3, 8, 32, 33), (1, 2, 16, 17), (1, 2, 8, 9)]
    )
    for stride, shift in itertools.product(strides, (0, 1) if mode < 2 else (0,))
]


def program(path, choices, case):
    recipe = load_recipe(path, Project(), SCHEDULES)
    config = configure(recipe, choices, (*recipe.arch, Arch(90))[0])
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


def digest(*arrays):
    return np.frombuffer(hashlib.sha256(b"".join(a.tobytes() for a in arrays)).digest(), np.uint8)


# For fp8, a mask of each byte of A and B, and the largest addend. The masks leave no NaN or infinity.
FP8_DATA = {
    "moderate": (0xBF, 4),
    "large": (0xF7, 6e4),
    "tiny": (0x8F, 2**-14),
    "sparse": (0x81, 1e-6),
}


def run_wgmma(remote, form):
    """The sums of each case of wgmma.cu.j2: on moderate numbers, and on any bits at all."""
    made, found = program(HERE / "wgmma.toml", {"FORM": form}, {}), {}
    total, factor = form.replace("tf32", "f32").split(".")[:2]
    for data in (*(FP8_DATA if factor in FP8 else ["moderate"]), "any"):
        inputs, (mask, largest) = {}, FP8_DATA.get(data, (0xFF, None))
        for buffer, kind in zip(made.plan.inputs, (factor, total), strict=True):
            bits = np.concatenate([noise(buffer.name, i) for i in range(6)]).view(np.uint8)
            bits = bits[: buffer.nbytes]
            if kind in FP8:
                bits = bits & np.uint8(mask)
            elif largest and kind in FLOATS:
                whole = bits.view(f"i{bits_of(kind) // 8}")
                bits = (whole / np.iinfo(whole.dtype).max * largest).astype(FLOATS[kind])
            inputs[buffer.name] = bits.view(np.uint32).reshape(buffer.shape).copy()
        if total == "s32" and data == "any":  # near the ends, where a sum saturates
            inputs["addends"] = inputs["addends"] % 2**17 + (2**31 - 2**16)
        (sums,) = remote.call(run, made, inputs)
        found |= {f"wgmma {form} {data} {i}": case for i, case in enumerate(sums) if case.any()}
    return found


def shipped_input(buffer, scale):
    bits = noise(buffer.name)[:761]
    if np.issubdtype(buffer.dtype.numpy, np.unsignedinteger):
        return np.resize(bits, buffer.shape).astype(buffer.dtype.numpy)
    pattern = np.resize((bits >> np.uint64(44)).astype(np.float64) / 2**12 - 128, buffer.shape)
    ramp = np.arange(buffer.size).reshape(buffer.shape) % 13 / 7
    return (scale * (pattern + ramp)).astype(buffer.dtype.numpy)


def run_shipped(remote, name):
    """Each variant's outputs, at shapes that take each kind of schedule.

    They are a digest, or a sample of the values if the kernel has approximate instructions.
    """
    path, found = RECIPES / f"{name}.toml", {}
    recipe = load_recipe(path, Project(), SCHEDULES)
    shapes = PRODUCTS if "k" in recipe.dimensions else SHAPES
    shapes = shapes if recipe.dimensions != ("rows",) else [{"rows": 37}]
    if "int4" in name:  # whole groups of weights
        shapes = [shape | {"k": shape["k"] // 128 * 128} for shape in shapes]
    for choices, shape in itertools.product(multiply(recipe.variants), shapes):
        made = program(path, choices, {"a": 1.375, "iterations": 9, "batch": 2} | shape)
        # Inputs of the usual size would overflow a product in f16.
        scale = 2**-6 if "k" in shape and "f16" in choices.values() else 1
        inputs = {buffer.name: shipped_input(buffer, scale) for buffer in made.plan.inputs}
        outputs = remote.call(run, made, inputs)
        key = " ".join(map(str, (name, *choices.values(), *list(shape.values())[:3])))
        if re.search(r"(ex2|rsqrt|div)\.approx", made.built.artifact.ptx):
            found[key] = outputs[0].ravel()[:: outputs[0].size // 500].astype(np.float32)
        else:
            found[key] = digest(*outputs)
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
    columns, case = RECIPES / "col_sum.toml", {"rows": 512, "cols": 4096}
    found["col_sum"] = program(columns, {"reduction.split": 1}, case)
    found["col_sum in registers"] = program(columns, {}, {"rows": 60, "cols": 4096})
    return found

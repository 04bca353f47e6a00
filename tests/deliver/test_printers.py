"""The planner gives one answer, whether it is evaluated, printed as Python, or printed as C."""

import ctypes
import math
import os
import random
import re
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import random_recipes
from recording import SCRATCH, Array
from recording_package import Package, answer, c_strides

import kbuild
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.cuda.loaded import CudaProgram
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.expr import evaluate
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Data, Project, Word
from kbuild.runtime import driver
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.strides import DENSE, read_strides

ADDRESS = 1 << 44
SEEDS = range(int(os.environ.get("FUZZ", 1)))
# Where several operations of one expression fail, C may report any of them.
ARITHMETIC = "64 bits|by zero|needs integers|is text|sizeof|negative (shift|power)|math domain"
VIEW_REFUSALS = ("negative stride", "not contiguous", "overlaps itself", "TMA needs a last one")


def draw_recipes(box, draw, write_recipe, count):
    """Return the config and the build of each of `count` random recipes that kbuild accepts."""
    builder, configs = Builder(lambda _: Cache(box.cache)), {}
    while len(configs) < count:
        path = box.write(f"r{len(configs)}.toml", write_recipe(draw))
        try:
            config = configure(load_recipe(path.absolute(), Project(), SCHEDULES), {}, Arch(90))
            configs[path.stem] = config, builder.build_one(config)
        except kbuild.KbuildError:
            continue
    return configs


def launch_evaluated(config, built, case, addresses):
    try:
        program = bind(make_plan(config, case, CARDS["H100"]), built)
    except kbuild.KbuildError as error:
        raise ValueError(f"{config.recipe.name}: {error.message}") from None
    CudaProgram(driver.gpu(0).module(program.work.image), program, 0).enqueue(addresses)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_recipes_get_one_answer(box, recorder, monkeypatch, seed):
    box.write("k.cu", random_recipes.SOURCE)
    draw = random.Random(seed)
    configs = draw_recipes(box, draw, random_recipes.recipe, 24)
    package = Package(box, recorder, monkeypatch, f"random{seed}", [f"{n}.toml" for n in configs])
    outcomes = Counter()

    def compare(name, numbers, offset):
        config, built = configs[name]
        x = Array([numbers["n"], 4 * numbers["m"]], address=ADDRESS + 4 * offset)
        case = {**numbers, "x": Data(Word("auto", config.recipe.where), offset)}
        addresses = {"x": x.data.ptr, "s": SCRATCH}
        wanted = answer(recorder, lambda: launch_evaluated(config, built, case, addresses))
        function = getattr(package.wheel, name)
        assert answer(recorder, lambda: function(x, numbers["q"], numbers["r"])) == wanted
        sizes = (ctypes.c_int64(numbers[key]) for key in "nm")
        arguments = ctypes.c_void_p(x.data.ptr), ctypes.c_int64(numbers["q"]), ctypes.c_double(numbers["r"]), *sizes  # fmt: skip
        from_c = answer(recorder, lambda: package.call_c(name, *arguments))
        if isinstance(wanted, str) and re.search(ARITHMETIC, wanted):
            assert re.search(ARITHMETIC, str(from_c)), wanted
        else:
            assert from_c == wanted
        outcomes["refused" if isinstance(wanted, str) else "launched" if wanted else "empty"] += 1

    for name in configs:
        for _ in range(60):
            compare(name, *random_recipes.case(draw))
    assert min(outcomes[kind] for kind in ("refused", "launched", "empty")) >= 20, outcomes


def draw_views(draw, recipe):
    """Return a case, its arrays, and the refusal of the first whose strides cannot be passed."""
    case = {"n": draw.choice([0, 1, 1, 2, 2, 3, 3, 5, 6]), "m": draw.choice([0, 1, 1, 2, 3, 3])}
    values = {**case, "twice": 2 * abs(6 // (4 - case["n"]))}
    arrays, refusal = {}, None
    for number, arg in enumerate(recipe.buffers.values()):
        if arg.is_optional and draw.random() < 0.3:
            case[arg.given_name] = False
            continue
        shape = [evaluate(size, values.__getitem__) for size in arg.shape]
        read = recipe.strided_axes.get(arg.name, ())
        strides = random_recipes.strides_for(draw, shape, read)
        arrays[arg.name] = Array(shape, address=ADDRESS * (1 + number), strides=strides)
        try:
            passed = read_strides(arg.name, shape, strides, len(shape), read)
        except ValueError as error:
            passed, refusal = {}, refusal or f"{recipe.name}: {error}"
        case |= {name.lstrip("%"): stride for name, stride in passed.items() if stride != DENSE}
        if arg.name == "x":  # a size of `b` may be this stride
            inner = shape[1] * case.get("x.stride(1)", math.prod(shape[2:]) * case.get("x.stride(2)", 1))  # fmt: skip
            values["x.stride(0)"] = case.get("x.stride(0)", inner)
    return case, arrays, refusal


def with_other_leading_axes(draw, array):
    """Return the same elements, with the first axis split in two, or dropped if it can be."""
    rows, *inner = array.shape
    pitch, *strides = (stride // array.itemsize for stride in array.strides)
    choices = [([1, rows], [77, pitch]), ([rows, 1], [pitch, 77])]
    if rows == 1:
        choices.append(([], []))
    if rows % 2 == 0:
        choices.append(([rows // 2, 2], [2 * pitch, pitch]))
    lengths, pitches = draw.choice(choices)
    return Array(lengths + inner, address=array.data.ptr, strides=pitches + strides)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_views_and_optional_buffers_get_one_answer(box, recorder, monkeypatch, seed):
    box.write("views.cu", random_recipes.VIEWS_SOURCE)
    draw = random.Random(seed)
    configs = draw_recipes(box, draw, random_recipes.views_recipe, 12)
    package = Package(box, recorder, monkeypatch, f"views{seed}", [f"{n}.toml" for n in configs])
    outcomes = Counter()

    def compare(name, config, built, loaded):
        case, arrays, wanted = draw_views(draw, config.recipe)
        gain = draw.choice([{}, {"gain": 0.5}])
        addresses = {key: array.data.ptr for key, array in arrays.items()}
        wanted = wanted or answer(recorder, lambda: launch_evaluated(config, built, case | gain, addresses))  # fmt: skip
        context = Path(f"{name}.toml").read_text(), {k: (a.shape, a.strides) for k, a in arrays.items()}  # fmt: skip

        dense, strided = [], []
        for array in map(arrays.get, "xby"):
            dense.append(array and ctypes.c_void_p(array.data.ptr))
            strided += [dense[-1], array and c_strides([each // 4 for each in array.strides])]
        rest = ctypes.c_float(gain.get("gain", config.recipe.scalars["gain"].default)), *(ctypes.c_int64(case[key]) for key in config.recipe.dimensions)  # fmt: skip
        calls = [lambda: package.call_c(f"{name}_strided", *strided, *rest)]
        if all(array.flags.c_contiguous for array in arrays.values()):
            calls.append(lambda: package.call_c(name, *dense, *rest))
        for call in calls:
            assert answer(recorder, call) == wanted, context

        named = arrays | gain
        if "y" not in arrays and config.recipe.buffers["y"].role == "out":
            named["y"] = False  # so that it is not allocated
        if config.recipe.buffers["x"].has_leading_axes and not isinstance(wanted, str):
            named["x"] = with_other_leading_axes(draw, arrays["x"])
        for function in (loaded, getattr(package.wheel, name)) * 2:  # a second call is cached
            got = answer(recorder, lambda: function(**named))  # noqa: B023
            if isinstance(got, str):  # `load` adds where the recipe says so
                got = re.sub(r" \(r\d+\.toml:\d+:\d+\)$", "", got)
            assert got == wanted, context

        if isinstance(wanted, str):
            outcomes.update(kind for kind in VIEW_REFUSALS if kind in wanted)
        elif wanted:
            outcomes["view" if any(".stride" in key for key in case) else "dense"] += 1
            outcomes["absent"] += len(arrays) < 3
            outcomes["map of a view"] += "x.stride(0)" in case and wanted[0][-1].strip("0") != ""

    for name, (config, built) in configs.items():
        loaded = kbuild.load(f"{name}.toml", device="cuda")
        for _ in range(70):
            compare(name, config, built, loaded)
    kinds = (*VIEW_REFUSALS, "view", "dense", "absent", "map of a view")
    assert min(outcomes[kind] for kind in kinds) >= 2, outcomes


def test_a_require_speaks_before_a_shape_that_it_protects(box, recorder, monkeypatch):
    launch = 'launch = { call = "k(x, x.stride(0))", grid = 1, block = 1 }'
    recipe = 'args = ["x: inout f32[n, cols]"]\nrequire = ["n > 0"]\nlet = { cols = "64 // n" }'
    box.kernel("__global__ void k(float* x, int pitch) {}", f"{recipe}\n{launch}")
    package = Package(box, recorder, monkeypatch, "protected", ["k.toml"])
    arguments = ctypes.c_void_p(ADDRESS), c_strides([64, 2]), ctypes.c_int64(0)
    assert "n > 0" in answer(recorder, lambda: package.call_c("k_strided", *arguments))


def test_half_of_a_size_is_a_float_and_so_no_grid(box, recorder, monkeypatch):
    launch = 'launch = { grid = "n / 2", block = 1 }'
    box.kernel("__global__ void k(float* x) {}", f'args = ["x: inout f32[n]"]\n{launch}')
    package = Package(box, recorder, monkeypatch, "half", ["k.toml"])
    for call in (
        lambda: kbuild.load("k.toml", device="cuda")(Array([8])),
        lambda: package.wheel.k(Array([8])),
        lambda: package.call_c("k", ctypes.c_void_p(ADDRESS), ctypes.c_int64(8)),
    ):
        assert answer(recorder, call).startswith("k: grid.x must be an integer, and is 4.0")


def test_a_size_that_is_a_float_for_some_cases_is_refused_for_just_those(box, recorder, monkeypatch):  # fmt: skip
    launch = 'launch = { grid = "n / 2 if n > 1000 else cdiv(n, 2)", block = 1 }'
    box.kernel("__global__ void k(float* x) {}", f'args = ["x: inout f32[n]"]\n{launch}')
    package = Package(box, recorder, monkeypatch, "halves", ["k.toml"])
    for call in (
        lambda n: package.wheel.k(Array([n])),
        lambda n: package.call_c("k", ctypes.c_void_p(ADDRESS), ctypes.c_int64(n)),
    ):
        assert answer(recorder, lambda: call(999))[0][4] == "500,1,1"  # noqa: B023
        assert answer(recorder, lambda: call(2000)) == "k: grid.x must be an integer, and is 1000.0"  # noqa: B023


def test_an_expression_as_deep_as_a_recipe_may_have_can_be_printed(box, recorder, monkeypatch):
    grid = "n"
    for level in range(49):
        grid = f"{'min' if level % 2 else 'max'}({grid} + 1, {999 * (level % 2)})"
    launch = f'launch = {{ grid = "{grid}", block = 1 }}'
    box.kernel("__global__ void k(float* x) {}", f'args = ["x: inout f32[n]"]\n{launch}')
    package = Package(box, recorder, monkeypatch, "deep", ["k.toml"])
    assert answer(recorder, lambda: package.wheel.k(Array([5])))[0][4] == "54,1,1"


def test_floats_and_values_of_either_kind_print_in_linear_size(box, recorder, monkeypatch):
    polynomial, either = "0.5", "max(n / 2, 1)"
    for _ in range(20):
        polynomial, either = f"({polynomial}) * s + 0.25", f"max({either} + n, 1)"
    launch = f'launch = {{ call = "k(x, {polynomial}, {either})", grid = 1, block = 1 }}'
    box.kernel("__global__ void k(float* x, double a, double b) {}", f'args = ["x: inout f32[n]", "s: f64"]\n{launch}')  # fmt: skip
    package = Package(box, recorder, monkeypatch, "linear", ["k.toml"])
    arguments = ctypes.c_void_p(ADDRESS), ctypes.c_double(0.5), ctypes.c_int64(3)
    assert answer(recorder, lambda: package.call_c("k", *arguments))[0][-2:] == [struct.pack("<d", v).hex() for v in (0.5, 61.5)]  # fmt: skip


def test_narrow_floats_reach_the_kernel_as_ml_dtypes_rounds_them(box, recorder, monkeypatch):
    names = ("f16", "bf16", "f8e4m3", "f8e5m2")
    parameters = ", ".join(f"{DTYPES[name].ctype} v{i}" for i, name in enumerate(names))
    scalars = ", ".join(f'"v{i}: {name}"' for i, name in enumerate(names))
    box.kernel(
        f"__global__ void k(__nv_fp8_e4m3* x, {parameters}) {{}}",
        f'args = ["x: inout f8e4m3[4]", {scalars}]\nlaunch = {{ grid = 1, block = 1 }}',
    )
    package = Package(box, recorder, monkeypatch, "narrow", ["k.toml"])
    loaded, x = kbuild.load("k.toml", device="cuda"), Array([4], "f8e4m3")
    (odd_nan,) = struct.unpack("<f", b"\xff\xff\xff\x7f")
    for value in (0.3, -0.0, 1.0625, 1.1875, 2**-10, 3 * 2**-10, -447.0, odd_nan):
        single = np.float32(value)
        wanted = [single.astype(DTYPES[name].numpy).tobytes().hex() for name in names]
        values = [float(single)] * 4
        for call in (
            lambda: loaded(x, *values),  # noqa: B023
            lambda: package.wheel.k(x, *values),  # noqa: B023
            lambda: package.call_c("k", ctypes.c_void_p(ADDRESS), *map(ctypes.c_float, values)),  # noqa: B023
        ):
            got = answer(recorder, call)[0][-4:]
            if value is odd_nan:
                assert got == ["007e", "c07f", "7f", "7e"]
            else:
                assert got == wanted, value
    with pytest.raises(kbuild.ArgumentError, match="`v2` must be a number that fits f8e4m3, not 500"):  # fmt: skip
        loaded(x, 1.0, 1.0, 500.0, 1.0)

"""The planner gives one answer, whether it is evaluated, printed as Python, or printed as C."""

import ctypes
import os
import random
import re
import struct
from collections import Counter

import numpy as np
import pytest
import random_recipes
from recording import SCRATCH, Array
from recording_package import Package, answer

import kbuild
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.cuda.loaded import CudaProgram
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Data, Project, Word
from kbuild.runtime import driver
from kbuild.runtime.dtypes import DTYPES

ADDRESS = 1 << 44
# Where several operations of one expression fail, C may report any of them.
ARITHMETIC = "64 bits|by zero|needs integers|is text|sizeof|negative (shift|power)|math domain"


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ", 1))))
def test_random_recipes_get_one_answer(box, recorder, monkeypatch, seed):
    box.write("k.cu", random_recipes.SOURCE)
    draw, builder, configs = random.Random(seed), Builder(lambda _: Cache(box.cache)), {}
    while len(configs) < 24:
        path = box.write(f"r{len(configs)}.toml", random_recipes.recipe(draw))
        try:
            config = configure(load_recipe(path.absolute(), Project(), SCHEDULES), {}, Arch(90))
            configs[path.stem] = config, builder.build_one(config)
        except kbuild.KbuildError:
            continue
    package = Package(box, recorder, monkeypatch, f"random{seed}", [f"{n}.toml" for n in configs])
    outcomes = Counter()

    def compare(name, numbers, offset):
        config, built = configs[name]
        x = Array([numbers["n"], 4 * numbers["m"]], address=ADDRESS + 4 * offset)

        def evaluated():
            case = {**numbers, "x": Data(Word("auto", config.recipe.where), offset)}
            try:
                program = bind(make_plan(config, case, CARDS["H100"]), built)
            except kbuild.KbuildError as error:
                raise ValueError(f"{name}: {error.message}") from None
            loaded = CudaProgram(driver.gpu(0).module(program.work.image), program, 0)
            loaded.enqueue({"x": x.data.ptr, "s": SCRATCH})

        wanted = answer(recorder, evaluated)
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

"""Launches of compiled kernels: what the compiler's answers rule out, and what must work."""

import pytest

from kbuild.base.errors import RecipeError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.cases import parse_settings, select_cases
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

REVERSE = """
    __global__ void k(const float* x, float* y, int n) {
      extern __shared__ float tile[];
      for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
      __syncthreads();
      for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = tile[n - 1 - i];
    }
"""
REVERSE_RECIPE = """
    args = ["x: f32[n]", "y: out f32[n]"]
    launch = { call = "k(x, y, n)", grid = 1, block = 256, smem = "4 * n", carveout = 100 }
    reference = { y = "x[::-1]" }
    cases = [{ n = 16384 }]
"""


def program(box, *settings):
    config = configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90))
    (case,) = select_cases(config.recipe, (), parse_settings(settings), config.choices)
    plan = make_plan(config, case, CARDS["H100"])
    return bind(plan, Builder(lambda _: Cache(box.cache)).build_one(config))


@pytest.mark.parametrize(
    ("launch", "said"),
    [
        ("grid = [1, 70000], block = 1", "grid.y is 70000, over its limit of 65535"),
        ('grid = "2**31", block = 1', "grid.x is 2147483648, over its limit of 2147483647"),
        ("grid = 1, block = [64, 32]", "the block has 2048 threads, over the limit of 1024"),
        ("grid = 1, block = 0", "block.x must be at least 1"),
        ('grid = 1, block = 1, smem = "228 * 1024"', "over H100's limit of 232448"),
        ('grid = 1, block = 1, smem = "227 * 1024"', "128 bytes of static shared memory"),
        ("grid = 3, block = 1, cluster = 2", "not a multiple of the cluster"),
        ("grid = 16, block = 1, cluster = 16", "over H100's limit of 8"),
        ("grid = 1, block = 512", "over the __launch_bounds__(256)"),
        ("grid = 1, block = 1, carveout = 101", "carveout is a percentage"),
    ],
)
def test_a_launch_that_the_card_cannot_make(box, launch, said):
    cuda = "__global__ void __launch_bounds__(256) k(float* x) { __shared__ volatile float s[32]; s[threadIdx.x] = 1; *x = s[1]; }"
    box.kernel(cuda, f'args = ["x: out f32[1]"]\nlaunch = {{ {launch} }}')
    with pytest.raises(RecipeError) as refusal:
        program(box)
    assert said in refusal.value.message
    assert refusal.value.where.line == 3


def test_a_size_takes_the_kernels_integer_type_and_must_fit_it(box):
    recipe = 'args = ["x: f32[n]"]\nlaunch = { call = "k(x, n, n)", grid = 1, block = 1 }'
    box.kernel("__global__ void k(const float4* x, size_t wide, int narrow) {}", recipe)
    _, wide, narrow = program(box, "n=258").launches[0].arguments
    assert (wide, narrow) == (b"\2\1\0\0\0\0\0\0", b"\2\1\0\0")
    with pytest.raises(RecipeError, match="`n` is 2147483648, which does not fit `int narrow`"):
        program(box, "n=2**31")
    with pytest.raises(RecipeError, match="`x` is only aligned to 4 bytes"):
        program(box, "n=4", "x=@1")


def test_a_declared_scalar_must_fit_its_dtype(box):
    box.examples()
    assert (
        "n=2147483648 does not fit `i32`" in box.run("plan", "saxpy.toml", "--set", "n=2**31").err
    )


def test_an_empty_grid_launches_nothing(box):
    assert box.json("plan", "row_max", "--set", "rows=0", "--set", "T=f32").only["launches"] == []


def test_64_kb_of_dynamic_shared_memory_needs_no_asking(box, device):
    box.kernel(REVERSE, REVERSE_RECIPE)
    assert set(box.json("verify", "k.toml", "--device", device).statuses) == {"pass"}


def test_a_transposed_view_is_honoured(box, device):
    box.write("ref.py", "def transposed(x):\n    return x.T\n")
    box.kernel(
        "__global__ void k(const int* x, int* y) { y[threadIdx.x % 3 * 2 + threadIdx.x / 3] = threadIdx.x % 3 * 2 + threadIdx.x / 3 == x[threadIdx.x] ? x[threadIdx.x] : -1; }",
        """
        args = ["x: i32[2, 3]", "y: out i32[3, 2]"]
        launch = { grid = 1, block = 6 }
        reference = { y = "ref.py:transposed" }
        cases = [{ x = "np.arange(6, dtype=np.int32).reshape(3, 2).T" }]
        """,
    )
    assert box.json("verify", "k.toml", "--device", device).statuses == ["pass"]


def test_scalars_of_every_size_arrive(box, device):
    box.kernel(
        """
        __global__ void k(bool on, double d, signed char c, __half h, long long l, __nv_bfloat16 b, double* y) {
          y[0] = on; y[1] = d; y[2] = c; y[3] = float(h); y[4] = l; y[5] = float(b);
        }
        """,
        """
        args = ["on: bool", "d: f64", "c: i8", "h: f16", "l: i64", "b: bf16", "y: out f64[6]"]
        launch = { grid = 1, block = 1 }
        reference = { y = "[on, d, c, h, l, b]" }
        cases = [{ on = true, d = 0.1, c = -5, h = 0.1, l = "2**40" }]
        """,
    )
    assert box.json("verify", "k.toml", "--device", device).statuses == ["pass"]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(box):
    box.write(
        "k.toml",
        """
        args = ["x: i8[rows, cols]", "value: out i8[rows]", "index: out i64[rows]"]
        reduction = { op = "max", input = "x", over = "cols", outputs = ["value", "index"] }
        reference = { value = "x.max(axis=1)", index = "x.argmax(axis=1)" }
        bench = [{ rows = 1, cols = "2**31 + 1000", x = "data.py:late_peak" }]
        """,
    )
    box.write(
        "data.py",
        "import numpy\ndef late_peak(shape):\n    x = numpy.zeros(shape, 'int8')\n    x[:, -5] = 1\n    return x\n",
    )
    assert box.json("bench", "k.toml").statuses == ["measured"]

"""The tolerance, the wide data and the description of a mismatch, with NumPy for the kernels."""

import math
import pickle
import re

import numpy as np
import pytest
from host_kernel import check_on_host
from ml_dtypes import bfloat16

from kbuild.base.errors import CheckFailed, RecipeError
from kbuild.device.observations import Observations
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.runtime.dtypes import DTYPES

F = np.float32
ONE = "0f3F800000"
EXP = f"ex2.approx.ftz.f32 {ONE}"
MMA = "mma.sync.aligned.m16n8k8.row.col.f32.{0}.{0}.f32"
MAP = "x: f32[2000]; y: out f32[2000]"
ROWS = "x: f32[40, 50]; y: out f32[40, 50]"
REDUCE = "x: f32[40, 50]; y: out f32[40]"
GEMM = "a: {0}[16, k]; b: {0}[k, 16]; y: out f32[16, 16]"
GELU = "x / 2 * np.vectorize(math.erfc)(-x / 2**0.5)"
SOFTMAX = "(e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)"


@pytest.fixture
def plan_of(box):
    def make(args, reference, extra="", case="", seed=0):
        listed = ", ".join(f'"{arg}"' for arg in args.split("; "))
        box.kernel(
            "",
            f"args = [{listed}]\nlaunch = {{ grid = 1, block = 1 }}\n{extra}\n"
            f'reference = {{ y = "{reference}" }}\ncases = [{{ {case} }}]',
        )
        config = configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90))
        return make_plan(config, config.recipe.cases[0], CARDS["H100"], seed)

    return make


def failure(plan, kernel, ptx=""):
    """Return the text of the check's failure, or "" if it passes."""
    try:
        check_on_host(plan, kernel, ptx)
    except CheckFailed as error:
        return str(error)
    return ""


def erf(x):
    return np.vectorize(math.erf)(x).astype(F)


def truncated(x, bits):
    return (np.asarray(x, F).view(np.uint32) >> bits << bits).view(F)


def two_moments(x):
    return (x * x).mean(1) - x.mean(1) ** 2


def softmax(x, largest):
    return np.exp(x - largest) / np.exp(x - largest).sum(1, keepdims=True)


def truncating_product(a, b):
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), 4):
        total += a[:, k : k + 4].astype(float) @ b[k : k + 4]
        total = (total.view(np.uint64) >> np.uint64(29) << np.uint64(29)).view(float)
    return total


def quantise(x):
    return np.clip(np.rint(x * (1 / (np.abs(x).max(1, keepdims=True) / 127))), -127, 127)


def direct_transform(x):
    turns = np.outer(np.arange(512), np.arange(257)) % 512 / 512
    terms = x[:, :, None] * np.exp(-2j * np.pi * turns).astype(np.complex64)
    return abs(terms.cumsum(1)[:, -1])


RIGHT = {
    "gelu": (MAP, GELU, lambda x: x / 2 * (1 + erf(x * F(0.70710678))), EXP),
    "softplus": (MAP, "np.log1p(np.exp(x))", lambda x: np.log(1 + np.exp(x)), EXP),
    "one_minus_cos": (MAP, "1 - np.cos(x)", lambda x: 1 - np.cos(x), ""),
    "tanh": (MAP, "np.tanh(x)", lambda x: 1 - 2 / (np.exp(2 * x) + 1), EXP),
    "two_moments": (REDUCE, "(x * x).mean(1) - x.mean(1)**2", two_moments, ""),
    "fourth_powers_overflow": (
        REDUCE,
        "(x**4).sum(1)**0.25",
        lambda x: (x**4).sum(1) ** 0.25,
        "",
    ),
    "deviation_by_two_moments": (
        REDUCE,
        "((x * x).mean(1) - x.mean(1)**2 + 1e-5)**-0.5",
        lambda x: (two_moments(x) + F(1e-5)) ** -0.5,
        "",
    ),
    "softmax": (ROWS, SOFTMAX, lambda x: softmax(x, x.max(1, keepdims=True)), EXP),
    "quantiser": (
        "x: bf16[100, 40]; y: out i8[100, 40]",
        "np.rint(x / (abs(x).max(1, keepdims=True) / 127))",
        quantise,
        "",
    ),
    "saturating_cast": (
        "x: f32[99]; y: out i8[99]",
        "np.rint(x * 8).astype(np.int8)",
        lambda x: np.clip(np.rint(x * 8), -128, 127),
        "",
    ),
    "reference_wraps": (
        "x: i16[99]; y: out i32[99]",
        "x + x",
        lambda x: 2 * x.astype(int),
        "",
    ),
    "angles_from_no_input": (
        "x: i8[1]; y: out f32[2000]",
        "np.sin(np.arange(2000) * 0.37)",
        lambda x: np.sin(np.arange(2000, dtype=F) * F(0.37)),
        "",
    ),
    "coordinates_from_a_grid": (
        "x: i8[1]; y: out f32[40, 50]",
        "np.cos(np.mgrid[:40, :50].prod(0) / 7) * np.sin(np.linspace(1, 900, 50))",
        lambda x: (
            np.cos(np.indices((40, 50), F).prod(0) / 7) * np.sin(np.linspace(1, 900, 50).astype(F))
        ),
        "",
    ),
    "angles_in_a_python_loop": (
        "x: f32[300]; y: out f32[300]",
        "[x[i] * math.cos(i * 1.37) for i in range(300)]",
        lambda x: x * np.cos(np.arange(300, dtype=F) * F(1.37)),
        "",
    ),
    "fourier_transform": (
        "x: f32[2, 512]; y: out f32[2, 257]",
        "abs(np.fft.rfft(x))",
        direct_transform,
        "",
    ),
    "huge_angle_absorbs_its_steps": (
        MAP,
        "sum(np.sin(x + i / 10) for i in range(20))",
        lambda x: sum(np.sin(x + F(i / 10)) for i in range(20)),
        "",
    ),
    "kink_of_an_interpolation": (
        "x: f32[2000]; y: out f32[2000]",
        "x * (1 - abs((t := np.arange(2000) + 1000 * np.pi) * 0.1 * 10 - t))",
        lambda x: x * F(1.00005),
        "",
    ),
    "converted_input": (MAP, "1 - np.cos(np.asarray(x, float))", lambda x: 1 - np.cos(x), ""),
    "index": (
        "x: f32[500]; i: u32[99]; y: out f32[99]",
        "x[i % 2**31 % 500]",
        lambda x, i: x[i],
        "",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_textbook_formula_passes_on_all_the_default_data(plan_of, name):
    args, reference, kernel, ptx = RIGHT[name]
    for seed in range(3):
        assert failure(plan_of(args, reference, seed=seed), kernel, ptx) == ""


@pytest.mark.parametrize("name", ["angles_in_a_python_loop", "fourier_transform"])
def test_those_rounding_errors_do_not_excuse_a_wrong_fourth_digit(plan_of, name):
    args, reference, kernel, _ = RIGHT[name]
    assert "`y` differs" in failure(plan_of(args, reference), lambda x: kernel(x) * 1.001)


def test_a_size_that_a_reference_computes_in_floats_gets_no_error(plan_of):
    plan = plan_of(MAP, "1 - np.cos(x[:int(0.1 * 3 * 20000 / 3)])")
    assert failure(plan, lambda x: 1 - np.cos(x)) == ""


def test_a_reference_in_torch_gets_rounding_errors_too(plan_of):
    pytest.importorskip("torch")
    plan = plan_of(MAP, "1 - torch.cos(x)")
    assert failure(plan, lambda x: 1 - np.cos(x)) == ""
    assert "times the wanted one" in failure(plan, lambda x: (1 - np.cos(x)) * 1.001)


def test_a_fourier_transform_in_torch_gets_the_errors_that_numpy_s_does(plan_of):
    pytest.importorskip("torch")
    plan = plan_of(RIGHT["fourier_transform"][0], "torch.fft.rfft(x).abs()")
    assert failure(plan, direct_transform) == ""
    assert "`y` differs" in failure(plan, lambda x: direct_transform(x) * 1.001)


def test_complex_intermediate_values_get_rounding_errors(plan_of):
    plan = plan_of(MAP, "abs(np.exp(0.37j * np.arange(2000)) - 1)")

    def kernel(x):
        return abs(np.exp(1j * (np.arange(2000, dtype=F) * F(0.37))) - 1)

    assert failure(plan, kernel) == ""
    assert "`y` differs" in failure(plan, lambda x: kernel(x) * 1.001)


WRONG_ON_WIDE_DATA = {
    "large values": (ROWS, SOFTMAX, lambda x: softmax(x, 0), EXP),
    "huge values": (MAP, "np.trunc(x)", lambda x: x.astype(np.int32), ""),
    "a large negative mean": (REDUCE, "x.var(1)", two_moments, ""),
    "a large mean": (
        MAP,
        "np.maximum(x, 0)",
        lambda x: np.where(abs(x - 1000) < 0.1, 0, x.clip(0)),
        "",
    ),
    "tiny values": (MAP, "np.log1p(abs(x))", lambda x: np.log(1 + abs(x)), ONE),
    "rounding ties and zeros": (
        "x: f32[99]; y: out i32[99]",
        "np.rint(np.clip(x, -99, 99))",
        lambda x: np.floor(np.clip(x, -99, 99) + 0.5),
        "",
    ),
    "the ends of its type": (
        "x: i32[99]; y: out i32[99]",
        "(x.astype(int) + x[::-1]) // 2",
        lambda x: (x + x[::-1]) // 2,
        "",
    ),
}


@pytest.mark.parametrize("data", WRONG_ON_WIDE_DATA)
def test_wide_data_finds_a_bug_unless_the_recipe_states_a_domain(plan_of, data):
    args, reference, kernel, ptx = WRONG_ON_WIDE_DATA[data]
    said = failure(plan_of(args, reference), kernel, ptx)
    assert f"with the data x: {data}\n" in said and 'data = { x = "normal" }' in said
    assert failure(plan_of(args, reference, 'data = { x = "positive" }'), kernel, ptx) == ""


SCAN = """
    import numpy as np

    def repeated(times):
        return sum(1 for _ in range(times))

    def scan(x):
        sums = x.astype(np.int64)
        for i in range(1, {count}):
            sums[i] += sums[i - 1]
        return sums
"""


@pytest.mark.parametrize(
    ("count", "is_caught"),
    [("len(sums)", True), ("sums.shape[0]", True), ("99 + 0 * repeated(sums.max())", False)],
)
def test_a_loop_rules_out_large_integers_only_if_they_count_its_turns(
    box, plan_of, count, is_caught
):
    box.write("scan.py", SCAN.format(count=count))
    plan = plan_of("x: i32[99]; y: out i64[99]", "scan.py:scan")
    said = failure(plan, lambda x: np.cumsum(x, dtype=np.int32))
    assert ("the ends of its type" in said) == is_caught


def test_integers_of_every_magnitude_are_tried(plan_of):
    plan = plan_of("x: i32[999]; y: out i32[999]", "np.minimum(x, 10**5)")
    said = failure(plan, lambda x: np.where(x > 1000, 10**5, x))
    assert "the ends of its type" in said


def test_a_wide_result_must_not_pass_through_the_narrow_type(plan_of, monkeypatch):
    monkeypatch.setattr(Arithmetic, "narrow_type", DTYPES["f16"])
    args = "w: f32[500]; g: f16[500]; y: out f32[500]"
    plan = plan_of(args, "w - g * 0.3", 'data = { w = "normal", g = "normal" }')

    def step(w, g):
        return w - (g.astype(F) * F(0.3)).astype(np.float16)

    assert failure(plan, step) == ""
    assert "`y` differs" in failure(plan, lambda w, g: step(w, g).astype(np.float16))


def test_the_default_data_has_zeros(plan_of):
    plan = plan_of(MAP, "np.sign(x)")
    assert failure(plan, lambda x: np.sign(x)) == ""
    assert "rounding ties and zeros" in failure(plan, lambda x: np.where(x > 0, 1, -1))


@pytest.mark.parametrize("reference", ["x", "x.astype('bfloat16')"])
def test_only_rounding_to_nearest_even_passes(plan_of, reference):
    plan = plan_of("x: f32[500]; y: out bf16[500]", reference)
    assert failure(plan, lambda x: x) == ""
    assert "as if it were rounded toward zero" in failure(plan, lambda x: truncated(x, 16))
    half_up = failure(plan, lambda x: truncated((x.view(np.uint32) + 0x8000).view(F), 16))
    assert "rounded away from zero" in half_up and "x: rounding ties" in half_up


def test_a_sum_that_is_kept_in_bf16_fails(plan_of):
    plan = plan_of("x: bf16[40, 8]; y: out bf16[40]", "(x * x).sum(1)")
    assert failure(plan, lambda x: (x * x).sum(1)) == ""
    assert "`y` differs" in failure(plan, lambda x: (x * x).astype(bfloat16).cumsum(1)[:, -1])


@pytest.mark.parametrize(
    ("dtype", "operands", "kernel"),
    [
        ("f16", "f16", truncating_product),
        ("f32", "tf32", lambda a, b: truncating_product(truncated(a, 13), truncated(b, 13))),
    ],
)
def test_a_tensor_core_needs_no_tolerance(plan_of, monkeypatch, dtype, operands, kernel):
    monkeypatch.setattr(Arithmetic, "narrow_type", None)  # these few words of PTX do not parse
    plan = plan_of(GEMM.format(dtype), "a @ b", case="k = 500")
    ptx = MMA.format(operands)
    assert failure(plan, kernel, ptx) == ""
    assert "`y` differs" in failure(plan, kernel)
    assert "`y` differs" in failure(plan, lambda a, b: kernel(a[:, 1:], b[1:]), ptx)


@pytest.mark.parametrize(
    ("statement", "narrow"),
    [
        ("y[i] = B(float(x[i]) * 0.3f);", None),
        ("y[i] = B(float(x[i]) * 0.3f) * x[i + 1];", "bf16"),
        ("y[i] = B(float(x[i]) * 0.3f); __syncthreads(); y[i + n] = y[n - i];", "bf16"),
        ("B sum = 0; for (int j = 0; j < n; ++j) sum += x[j] * x[j]; y[i] = sum;", None),
        ("for (int j = i; j < n; j += 32) y[j] = hexp(x[j]) / x[j];", "bf16"),
        ("y[i] = __float2bfloat16_rz(float(x[i]) * 0.3f) * x[i + 1];", None),
        ("y[i] = B(float(__half(float(x[i]) * 0.3f)) * 3);", None),
    ],
    ids=["stored", "reused", "reloaded", "accumulated", "looped", "truncated", "foreign"],
)
def test_the_ptx_shows_which_narrow_type_a_kernel_is_entitled_to(box, plan_of, statement, narrow):
    plan = plan_of("x: bf16[9]; y: out bf16[9]; n: i32", "x", 'compiler = "nvrtc"', "n = 1")
    box.write(
        "k.cu.j2",
        "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\nusing B = __nv_bfloat16;\n"
        f"__global__ void k(const B* x, B* y, int n) {{ int i = threadIdx.x; {statement} }}",
    )
    assert box.run("compile", "k.toml", "--arch", "sm_90", "--out", "out").code == 0
    (ptx,) = box.folder.glob("out/**/*.ptx")
    found = Arithmetic(plan, ptx.read_text()).narrow_type
    assert (found and found.name) == narrow


@pytest.mark.parametrize(
    ("out", "tolerance", "kernel", "passes"),
    [
        ("f32", "", lambda x: np.nextafter(x, 2 * x), True),
        ("f32", "atol = 0", lambda x: np.nextafter(x, 2 * x), False),
        ("f32", "rtol = 1e-3", lambda x: x * 1.0005, True),
        ("f32", "atol = 1e-2", lambda x: x * 1.001, True),  # it grows with the wide data
        ("f32", "rtol = 1e-7", lambda x: x * 1.0000005, False),
        ("f8e4m3", "", lambda x: x * 1.05, False),
        ("f8e4m3", "rtol = 0.2, atol = 0.002", lambda x: np.clip(x * 1.05, -448, 448), True),
        ("i32", "atol = 1", lambda x: np.floor(x), True),
        ("i32", "atol = 1", lambda x: np.floor(x) - 1, False),
    ],
)
def test_a_stated_tolerance_tightens_and_loosens(plan_of, out, tolerance, kernel, passes):
    extra = f"tolerance = {{ y = {{ {tolerance} }} }}" if tolerance else ""
    plan = plan_of(f"x: f32[99]; y: out {out}[99]", "np.rint(x)" if out == "i32" else "x", extra)
    said = failure(plan, kernel)
    assert said == "" if passes else "`y` differs" in said


def test_a_value_that_equals_the_poison_is_not_called_unwritten(plan_of):
    plan = plan_of("x: i8[9]; y: out i8[9]", "abs(x)")
    said = failure(plan, lambda x: np.full(9, -1))
    assert "got -1" in said and "never written" not in said
    said = failure(plan, lambda x: np.ma.array(abs(x), mask=np.arange(9) > 5))
    assert "elements 6 to 8\n3 of them were never written" in said


def test_a_case_that_compares_nothing_is_refused(plan_of):
    def run(case):
        plan = plan_of("x: f32[n]; y: out f32[1]", "np.log(x).mean()", case=case)
        return failure(plan, lambda x: np.log(x).sum() / x.size)

    with pytest.raises(RecipeError, match="nothing could be compared"):
        run("n = 99")
    assert run('n = 99, x = "nan"') == run("n = 0") == run('n = 99, x = "positive"') == ""


def test_a_data_expression_sees_floats_in_f64(plan_of):
    args = "x: bf16[4096]; s: f32[1]; y: out f32[1]"
    plan = plan_of(args, "x.sum()", case='x = "ones", s = "x.sum()"')
    assert failure(plan, lambda x, s: s) == ""


def spoiled(index):
    def kernel(x):
        x[index] = np.random.default_rng(0).normal(size=x[index].shape)
        return x

    return kernel


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (spoiled(np.s_[:, 64:128]), "are columns 64 to 127 of every row\n"),
        (spoiled(np.s_[-1]), "are the last row\n"),
        (spoiled(np.s_[:, 192:]), "are columns 192 to 199 (the last tile only) of every row\n"),
        (spoiled(np.s_[:, 3::4]), "are every fourth column (from 3) of every row\n"),
        (spoiled(np.s_[:, np.arange(200) % 32 >= 16]), "columns 16 to 31 in each group of 32"),
        (spoiled(np.s_[8:16, 5]), "are column 5 of rows 8 to 15\n"),
        (spoiled(np.arange(40_000).reshape(200, 200) >= 39_680), "elements 39680 to 39999"),
        (spoiled(np.tri(200, k=-1, dtype=bool)), "are all below the diagonal"),
        (lambda x: x / 2, "is 0.5 times the wanted one"),
        (lambda x: x - 3, "is the wanted one - 3"),
        (lambda x: np.append(x.flat[1:], x[-1, -1]), "is the one wanted in the next element"),
        (lambda x: x.T, "the result is transposed"),
    ],
)
def test_a_mismatch_says_what_the_wrong_elements_have_in_common(plan_of, kernel, said):
    assert said in failure(plan_of("x: f32[200, 200]; y: out f32[200, 200]", "x"), kernel)


def test_scattered_errors_are_given_no_pattern(plan_of):
    is_wrong = np.random.default_rng(1).random((200, 200)) < 0.01
    said = failure(plan_of("x: f32[200, 200]; y: out f32[200, 200]", "x"), spoiled(is_wrong))
    assert [line.split()[0] for line in said.splitlines()] == ["error:", "on"]


def test_a_failure_carries_its_observations_and_saves_its_arrays(box, plan_of):
    plan = plan_of("x: bf16[9]; y: out bf16[9]", "abs(x)", case='x = "positive"')
    assert check_on_host(plan, lambda x: x).observations == Observations()
    with pytest.raises(CheckFailed) as failed:
        check_on_host(plan, lambda x: -x, dump=box.folder / "arrays.npz")
    assert pickle.loads(pickle.dumps(failed.value)).observations == Observations()
    with np.load(box.folder / "arrays.npz") as saved:
        assert np.array_equal(saved["input.x"], saved["wanted.y"])
        assert np.array_equal(saved["input.x"], -saved["got.y"])


def test_the_cpu_device_names_the_store_that_wrote_the_worst_element(box):
    box.kernel(
        """
        __global__ void k(const float* x, float* y) {
          int i = blockIdx.x * 32 + threadIdx.x;
          y[i] = x[i];
          if (i == 37) y[i] = x[0];
        }""",
        """
        args = ["x: f32[64]", "y: out f32[64]"]
        launch = { grid = 2, block = 32 }
        reference = { y = "x" }
        cases = [{}]""",
    )
    message = box.json("verify", "k.toml", "--device", "cpu").results[0]["message"]
    assert re.search(
        r"written at k.cu.j2:4\S*, by thread \(5, 0, 0\) of block \(1, 0, 0\)", message
    )

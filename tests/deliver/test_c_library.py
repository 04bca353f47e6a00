"""What only the C library has: contexts, older drivers and headers, C's types, and its header."""

import ctypes
import math
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_float, c_int64, c_void_p
from pathlib import Path

import pytest
from conftest import EXAMPLES, ROOT
from recording import INCLUDE, Array
from recording_package import GCC, Package, answer, c_strides
from tunable import STRUCTS, STRUCTS_RECIPE

import kbuild
from kbuild.build.toolchain.locate import find_program
from kbuild.hardware.target import CARDS
from kbuild.runtime.arguments import read_scalar
from kbuild.runtime.driver_version import too_old
from kbuild.runtime.dtypes import DTYPES

ADDRESS = c_void_p(1 << 44)
PLAIN = "__global__ void k(float* x) {}"
VIEW = "__global__ void k(const float* x, const float* b, long long pitch, float* s) {}"


def pack(box, *options):
    return box.json("pack", *options, "--name=p", "--version=1", "--allow-unverified")


def declarations(made):
    header = Path(made.json["library"], "p.h").read_text()
    return re.findall(
        r"CUresult (\w+)\((.*?)\)", " ".join(re.sub(r"/\*.*?\*/", "", header).split())
    )


# Contexts. tests/support/recording_contexts.c says how a handle or an address names one.

IN_POOL = 16
STREAM_IN = 100


class Contexts:
    """A library whose function sets variables, on a driver that has contexts."""

    def __init__(self, package):
        self.package, self.cuda = package, package.library

    def arguments(self, *places):
        return [*(c_void_p(place << 44 | 256) for place in places), c_int64(4), c_int64(2)]

    def call(self, places, current=None, stream=0):
        """Call it on a new thread, and return the context of the launch."""

        def on_thread():
            if current:
                self.cuda.cuCtxPushCurrent_v2(c_void_p(current))
            try:
                self.package.call_c("k", *self.arguments(*places), stream=stream)
            finally:
                assert self.cuda.stack_depth() == bool(current)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_thread).result()
        return self.cuda.last_launch_context()

    def start_primary(self, device):
        self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(c_void_p()), device)


@pytest.fixture
def contexts(box, recorder, monkeypatch):
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    link = [ROOT / "tests/support/recording_contexts.c"]
    return Contexts(Package(box, recorder, monkeypatch, "contexts", ["k.toml"], link))


def test_a_call_runs_in_the_context_of_its_stream_its_thread_or_its_buffers(contexts):
    cuda = contexts.cuda
    assert contexts.package.scratch_bytes("k", None, None, None, c_int64(4), c_int64(2)) == 0
    assert not cuda.is_alive(1)  # a query starts the driver, and no context
    for device in range(4):
        contexts.start_primary(device)
    cuda.create_context(7, 1)

    contexts.package.scratch_bytes("k", *contexts.arguments(4, 4, 4))
    assert cuda.last_described_device() == 3
    assert contexts.call([1, 1, 1], current=1, stream=STREAM_IN + 3) == 3
    assert cuda.last_described_device() == 2
    assert contexts.call([1, 1, 1], stream=STREAM_IN + 7) == 7
    for default_stream in (0, 1, 2):
        assert contexts.call([2, 2, 2], current=1, stream=default_stream) == 1
        assert contexts.call([7, 7, 7], stream=default_stream) == 7
    assert contexts.call([0, 0, 2]) == 2  # host memory says nothing
    assert contexts.call([0, 0, 0]) == 1
    assert contexts.call([IN_POOL + 2] * 3) == 3
    assert [cuda.references(context) for context in (1, 2, 3, 4)] == [1, 1, 1, 1]
    with pytest.raises(ValueError, match="`x` is null"):  # a refusal pops the context too
        contexts.arguments = lambda *_: [None, c_void_p(2 << 44), ADDRESS, c_int64(4), c_int64(2)]
        contexts.call([])


def test_a_context_that_is_destroyed_or_reset_leaves_nothing_stale(contexts):
    cuda = contexts.cuda
    contexts.start_primary(0)
    for life in range(3):
        cuda.create_context(7, 0)
        for context in (1, 7, 1, 7):
            assert contexts.call([context] * 3, current=context) == context
        assert cuda.event_count() == 2 + life
        cuda.destroy_context(7)
    assert contexts.call([1, 1, 1], current=7) == 1  # the thread's own context is gone

    cuda.destroy_context(1)  # as cudaDeviceReset does; a pool's memory outlives that
    assert contexts.call([IN_POOL] * 3, current=1) == 1
    assert contexts.call([IN_POOL + 1] * 3) == 2
    assert cuda.is_alive(2)  # the library started it, and the launch may still be running


@pytest.mark.gpu(alone=True)  # creating a context takes many seconds on a busy card
def test_on_a_gpu_a_runtime_api_program_calls_from_any_thread_and_context(box):
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    recipes = ["k.toml", EXAMPLES / "scale_rows.toml", "--set=T=f32"]
    made = box.json("pack", *recipes, "--name=demo", "--version=1", "--allow-unverified")
    assert made.code == 0, made.err
    library, nvcc = made.json["library"], find_program("nvcc")
    subprocess.run([*GCC, "-O2", f"-isystem{INCLUDE}", "-c", f"{library}/demo.c"], check=True)
    inputs = [ROOT / "tests/deliver/packed/threads.cu", "demo.o", f"-L{INCLUDE.parent}/lib"]
    subprocess.run([nvcc, f"-I{library}", *inputs, "-lcuda", "-o", "threads"], check=True)
    subprocess.run(["./threads"], check=True, timeout=120)


# CUDA 12


@pytest.fixture
def carving(box, recorder, monkeypatch):
    launch = 'launch = { grid = 1, block = 1, carveout = "25" }'
    box.kernel(PLAIN, f'args = ["x: inout f32[4]"]\n{launch}')
    # What the compiler at hand cannot give: images as CUDA 12.8 builds them.
    monkeypatch.setattr("kbuild.deliver.pack.contents.Image.cubin_needs", 12000)
    monkeypatch.setattr("kbuild.deliver.pack.contents.Image.ptx_needs", 12080)
    return Package(box, recorder, monkeypatch, "carving", ["k.toml"])


def on_driver(recorder, version, card="H100"):
    recorder.cuda.set_driver_version(version)
    recorder.become(CARDS[card])
    recorder.notes()


def test_a_driver_that_is_too_old_for_the_cubin_or_the_ptx_is_told_so(recorder, carving):
    for card, found, needed in (("H100", 11080, 12000), ("B200", 12060, 12080)):
        on_driver(recorder, found, card)
        for function in (carving.call_c, carving.scratch_bytes):
            with pytest.raises(ValueError) as refusal:
                function("k", ADDRESS)
            assert str(refusal.value) == f"k: {too_old('carving', needed, found)}"
            assert carving.status == 801  # CUDA_ERROR_NOT_SUPPORTED
        assert recorder.notes() == []
        on_driver(recorder, needed, card)
        assert len(answer(recorder, lambda: carving.call_c("k", ADDRESS))) == 1


def test_a_driver_before_12_5_gets_the_carveout_as_the_kernel_s_attribute(recorder, carving):
    on_driver(recorder, 12040)
    carving.call_c("k", ADDRESS)
    before, launch, after = recorder.notes()
    assert (before, launch[7], after) == (["carveout", "25"], "", ["carveout", "-1"])
    on_driver(recorder, 12050)
    carving.call_c("k", ADDRESS)
    assert [note[7] for note in recorder.notes()] == ["14=25,0,0;"]


def test_a_wheel_serves_older_drivers_in_the_same_way(recorder, carving):
    on_driver(recorder, 11080)
    with pytest.raises(carving.wheel.DeviceError) as refusal:
        carving.wheel.k(Array([4], device=recorder.ordinal))
    assert str(refusal.value) == too_old("carving", 12000, 11080)
    on_driver(recorder, 12040)
    carving.wheel.k(Array([4], device=recorder.ordinal))
    before, launch = recorder.notes()
    assert (before, launch[7]) == (["carveout", "25"], "")
    with pytest.raises(kbuild.DeviceError, match="`k` needs NVIDIA driver 580 or later"):
        kbuild.load("k.toml", device="cuda")(Array([4], device=recorder.ordinal))


def driver_functions(box, include):
    """Compile a library with the cuda.h in `include`, and return what it needs of the driver."""
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    source = Path(pack(box, "k.toml").json["library"], "p.c")
    subprocess.run([*GCC, f"-isystem{include}", "-c", source], check=True)
    listing = subprocess.run(["nm", "-u", "p.o"], capture_output=True, text=True, check=True)
    return set(re.findall(r"\bcu[A-Z]\w+", listing.stdout))


def test_it_calls_only_what_a_12_0_driver_has(box):
    """NAME_v2 is a function's second form, and cudaTypedefs.h has the release of each form."""
    typedefs = (INCLUDE / "cudaTypedefs.h").read_text()
    needed = driver_functions(box, INCLUDE)
    assert {"cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuCtxPushCurrent_v2"} <= needed
    for symbol in needed:
        name, _, form = symbol.partition("_v")
        releases = sorted(set(map(int, re.findall(rf"PFN_{name}_v(\d+)\)", typedefs))))
        assert releases[int(form or 1) - 1] <= 12000, symbol


def test_it_compiles_with_the_header_of_cuda_12(box):
    folders = (Path(entry, "nvidia/cuda_runtime/include") for entry in sys.path)
    include = next((folder for folder in folders if (folder / "cuda.h").exists()), None)
    if include is None:
        pytest.skip("nvidia-cuda-runtime-cu12 is not installed")
    assert driver_functions(box, include) == driver_functions(box, INCLUDE)


# Scalars


def f32(bits):
    return struct.unpack("<f", struct.pack("<I", bits))[0]


def edges(dtype):
    """Yield each special f32, and those on and beside this dtype's ties, the last tie included."""
    step = 2.0 ** (1 - dtype.precision)
    least, top = 2.0**dtype.least_exponent, 2.0 ** math.floor(math.log2(dtype.largest))
    ties = [base + unit * step * k / 2 for base, unit in ((0, least), (1, 1)) for k in range(5)]
    ties += [least * (1 - step / 2), 2 - step / 2, dtype.largest, dtype.largest + top * step / 2]
    patterns = [0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7FC00001, 0x7FFF8000, 0x7FFFFFFF]
    for tie in ties:
        (bits,) = struct.unpack("<I", DTYPES["f32"].encode(tie))
        patterns += [bits, bits + 1, max(bits - 1, 0)]
    for bits in patterns:
        yield from (f32(bits), f32(bits | 1 << 31))


def as_python_takes(dtype, value):
    try:
        return dtype.encode(read_scalar("v", dtype, value)).hex()
    except ValueError as refusal:
        return f"k: {refusal}"


@pytest.mark.parametrize(
    ("names", "c_type"),
    [
        ("f16 bf16 f8e4m3 f8e5m2 f32", c_float),
        ("f16 bf16 f8e4m3 f32 f64 i8 u32", c_double),
        ("i8 u8 i32 u32 i64", c_int64),
    ],
)
def test_a_scalar_gets_python_s_bits_or_its_refusal(box, recorder, monkeypatch, names, c_type):
    source = "#include <cuda_bf16.h>\n#include <cuda_fp8.h>\ntemplate <class T> __global__ void k(float* x, T v) {}"  # fmt: skip
    box.kernel(source, f"""
        args = ["x: inout f32[4]", "v: T"]
        variants = {{ T = {names.split()} }}
        launch = {{ call = "k<T>(x, v)", grid = 1, block = 1 }}
    """)  # fmt: skip
    package = Package(box, recorder, monkeypatch, f"scalars_{c_type.__name__}", ["k.toml"])
    refused = 0
    for variant, dtype in enumerate(DTYPES[name] for name in names.split()):
        if dtype.kind == "int":
            values = [limit + by for limit in dtype.limits for by in (-1, 0, 1)]
            values = [value for value in values if -(2**63) <= value < 2**63]
            values += [1.5, math.nan, 1e30] if c_type is c_double else []
        else:
            values = list(edges(DTYPES["f32"] if dtype.size == 8 else dtype))
            if c_type is c_double:  # these round differently if they go through an f32
                values += [math.nextafter(v, to) for v in values for to in (-math.inf, math.inf)]
                values += [1e39, -1.2345678901234567e300, 2.0**128 - 2.0**103]
        for value in values:
            got = answer(recorder, lambda: package.call_c("k", variant, ADDRESS, c_type(value)))  # noqa: B023
            refused += isinstance(got, str)
            wanted = as_python_takes(dtype, value)
            if not isinstance(got, str) and dtype.size == 8:  # `answer` hides such words
                wanted = re.sub(r"^(\w{14}1\w|0{16})$", "scratch", wanted)
            assert (got if isinstance(got, str) else got[0][-1]) == wanted, (dtype.name, value)
    assert refused >= 8


# Scratch

OWN_SCRATCH = 1 << 59
UNFIT_SCRATCH = {(0, 0): "too small", (OWN_SCRATCH, 256): "too small", (OWN_SCRATCH + 4, 2**40): "not aligned"}  # fmt: skip


def test_scratch_that_does_not_suit_the_call_is_refused(box, recorder, monkeypatch):
    box.kernel(VIEW, view_recipe("n"))
    library = Package(box, recorder, monkeypatch, "unfit", ["k.toml"]).library
    library.unfit_error.restype = ctypes.c_char_p
    for (address, size), said in UNFIT_SCRATCH.items():
        scratch = c_void_p(address), ctypes.c_size_t(size)
        assert library.unfit_k(ADDRESS, None, c_int64(2), c_int64(3), *scratch, None) == 1
        assert said in library.unfit_error().decode() and recorder.notes() == []


@pytest.mark.parametrize("recipe", ["sgemm", "extended.toml"])
def test_sgemm_allocates_the_scratch_that_it_is_not_given(
    box, shared_cache, recorder, monkeypatch, recipe
):
    """The released sgemm needed none, so its callers may pass anything."""
    box.write("extended.toml", 'extends = "sgemm.toml"\nname = "sgemm"')
    package = Package(box, recorder, monkeypatch, "splitting", [recipe, "--no-lock"])

    def arguments(k):
        return c_float(1), ADDRESS, ADDRESS, c_float(0), ADDRESS, *map(c_int64, (64, k, 128))

    def call(k, address, size):
        scratch = c_void_p(address), ctypes.c_size_t(size)
        assert package.library.splitting_sgemm(*arguments(k), *scratch, c_void_p(5)) == 0
        return recorder.notes()

    needed = package.scratch_bytes("sgemm", *arguments(4096))
    assert needed > 256
    for unfit in UNFIT_SCRATCH:
        assert [note[0] for note in call(16, *unfit)] == ["launch"]  # k is not split
        allocate, *work, free = call(4096, *unfit)
        address = allocate[2]
        assert (allocate, free) == (["allocate", "5", address, str(needed)], ["free", "5", address])
        assert work == call(4096, int(address), needed)
        assert [note[0] for note in work] == ["fill", "launch"]


# The header


def view_recipe(pitch, more=""):
    return f"""
        args = ["x: f32[*m, n]", "b: optional f32[n]"]
        scratch = ["s: f32[1000 if b.given else 100]"]
        launch = {{ call = "k(x, b, {pitch}, s)", grid = 1, block = 1 }}
        {more}
    """


def test_no_signature_changes_when_a_recipe_reads_more_strides(box):
    found = []
    for pitch in ("n", "x.stride(0)", "x.stride(0) + x.stride(1) + b.stride(0)"):
        box.kernel(VIEW, view_recipe(pitch))
        found.append(declarations(pack(box, "k.toml", f"--out=dist{len(found)}")))
    assert [name for name, _ in found[1]] == ["p_k", "p_k_scratch", "p_k_strided", "p_k_strided_scratch"]  # fmt: skip
    assert found[0] == found[1][:2] and found[1] == found[2]


def test_a_null_buffer_is_absent_if_it_is_optional_and_else_refused(box, recorder, monkeypatch):
    box.kernel(VIEW, view_recipe("x.stride(0)", 'require = ["b.given or n < 9", "not b.given or m < 9"]'))  # fmt: skip
    package = Package(box, recorder, monkeypatch, "nulls", ["k.toml"])

    def sizes(m, n):
        return c_int64(m), c_int64(n)

    def call(x, b, m, n):
        return answer(recorder, lambda: package.call_c("k", x, b, *sizes(m, n)))

    assert call(None, ADDRESS, 2, 3) == "k: `x` is null"
    assert len(call(None, ADDRESS, 0, 3)) == len(call(ADDRESS, None, 2, 3)) == 1
    assert "b.given or n < 9" in call(ADDRESS, None, 2, 10)
    assert package.scratch_bytes("k", ADDRESS, None, *sizes(2, 3)) == 512
    assert package.scratch_bytes("k", ADDRESS, ADDRESS, *sizes(2, 3)) == 4096
    # With no pointers at all, the answer serves whichever calls the recipe allows.
    for m, n, wanted in ((2, 3, 4096), (2, 10, 4096), (10, 3, 512)):
        assert package.scratch_bytes("k", None, None, *sizes(m, n)) == wanted
        strided = None, c_strides([16, 1]), None, None
        assert package.scratch_bytes("k_strided", *strided, *sizes(m, n)) == wanted
    with pytest.raises(ValueError, match=r"not b\.given or m < 9"):
        package.scratch_bytes("k", None, None, *sizes(10, 10))


@pytest.mark.parametrize("other", ["k_strided", "k_strided_scratch"])
def test_a_recipe_that_has_the_name_of_a_strided_function_is_refused(box, other):
    box.kernel(VIEW, view_recipe("n"))
    shutil.copy("k.toml", f"{other}.toml")
    assert pack(box, "k.toml", f"{other}.toml", "--out=dense").code == 0
    box.kernel(VIEW, view_recipe("x.stride(0)"))
    outcome = pack(box, "k.toml", f"{other}.toml")
    assert outcome.code != 0 and not Path("dist").exists()
    assert f"needs the name `p_{other}` in C, and so does `{other}`" in outcome.err


def test_a_shipped_recipe_leaves_that_name_to_a_package_that_has_it(box, monkeypatch):
    box.kernel(VIEW, view_recipe("n"))
    box.write("own/k_strided.toml", Path("k.toml").read_text().replace('"k.cu', '"../k.cu'))
    before = declarations(pack(box, "k.toml", "own/k_strided.toml", "--out=before"))
    box.kernel(VIEW, view_recipe("x.stride(0)"))
    monkeypatch.setattr("kbuild.base.shipped.RECIPES", Path.cwd())
    assert declarations(pack(box, "k.toml", "own/k_strided.toml")) == before


def test_defaults_are_constants_in_c_and_cpp(box):
    defaults = {
        "eps: f32 = 1e-6": "1e-6f",
        "whole: f64 = 3": "3.0",
        "low: bf16 = -inf": "-INFINITY",
        "least: i64 = -2**62 * 2": "INT64_MIN",
        "count: u8 = 255": "255",
        "on: bool = true": "true",
    }
    args = ["x: inout f32[4]", *defaults, "none: f32 = nan"]
    box.kernel(PLAIN, f'args = {args}\nlaunch = {{ call = "k(x)", grid = 1, block = 1 }}')
    made = pack(box, "k.toml")
    assert made.code == 0, made.err
    tests = [f"P_K_{arg.split(':')[0].upper()}_DEFAULT == {value}" for arg, value in defaults.items()]  # fmt: skip
    box.write("main.c", f"#include <p.h>\nint main(void) {{ return !({' && '.join(tests)} && isnan(P_K_NONE_DEFAULT)); }}\n")  # fmt: skip
    for compiler in (GCC, ["g++", "-xc++", "-Wall", "-Wconversion", "-Werror"]):
        subprocess.run([*compiler, f"-isystem{INCLUDE}", f"-I{made.json['library']}", "main.c"], check=True)  # fmt: skip
        subprocess.run(["./a.out"], check=True)


def test_two_defaults_with_one_name_in_c_are_refused(box):
    args = ["x: inout f32[4]", "eps: f32 = 1", "Eps: f32 = 2"]
    box.kernel(PLAIN, f'args = {args}\nlaunch = {{ call = "k(x)", grid = 1, block = 1 }}')
    outcome = pack(box, "k.toml")
    assert outcome.code != 0 and "the default of `Eps` needs the name `P_K_EPS_DEFAULT`" in outcome.err  # fmt: skip


def test_the_header_says_whose_a_backward_is(box):
    source = "__global__ void k(const float* a, float* b) {}"
    launch = "launch = { grid = 1, block = 1 }"
    box.kernel(source, f'args = ["x: f32[n]", "y: out f32[n]"]\nbackward = "back"\n{launch}')
    box.write("back.toml", 'source = "k.cu.j2"\nargs = ["grad_y: f32[n]", "grad_x: out f32[n]"]\nlaunch = { call = "k(grad_y, grad_x)", grid = 1, block = 1 }')  # fmt: skip
    made = pack(box, "k.toml", "back.toml")
    assert made.code == 0, made.err
    header = Path(made.json["library"], "p.h").read_text()
    assert "/* This is the backward of p_k. */\nCUresult p_back(" in header

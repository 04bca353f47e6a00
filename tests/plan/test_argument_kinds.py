"""Tensor maps anywhere, arrays of pointers, pointers that carry bytes, and libraries' types."""

import ctypes
import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from recording import INCLUDE, SCRATCH, Array
from recording_package import Package

import kbuild
from kbuild.base.errors import RecipeError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.checks import check_calls
from kbuild.device.cuda.loaded import CudaProgram
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.digest import plan_digest
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.runtime import driver, tables

# Block i copies panel i, of 8 x 8 floats, through each of six tensor maps.
MAPS = r"""
struct alignas(64) Map { unsigned long long opaque[16]; };
struct Params { int scale; Map own; const Map* pointed; float* y; };
__constant__ Map constant_map;

__device__ void acquire(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

__global__ void k(const __grid_constant__ Params p, const Map* one, const Map* two) {
  __shared__ alignas(128) float tiles[6][64];
  __shared__ alignas(8) unsigned long long full;
  const unsigned barrier = __cvta_generic_to_shared(&full);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1536;" ::"r"(barrier) : "memory");
    const Map* maps[] = {p.pointed, one, two, two + 1, &p.own, &constant_map};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      if (i < 4) acquire(maps[i]);
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %2, %3}], [%4];" ::"r"((unsigned)__cvta_generic_to_shared(tiles[i])),
          "l"(maps[i]), "r"(0), "r"(blockIdx.x), "r"(barrier) : "memory");
    }
  }
  __syncthreads();
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  for (int i = 0; i < 6; ++i)
    p.y[(i * gridDim.x + blockIdx.x) * 64 + threadIdx.x] = p.scale * tiles[i][threadIdx.x];
}
"""
MAPS_RECIPE = """
arch = "sm_90a"
args = ["x: f32[8, 8 * n]", "w: f32[n, 8, 8]", "y: out f32[6, n, 8, 8]"]
structs = { p = { scale = 2, own = "panels", pointed = "whole", y = "y" } }
arrays = { both = ["whole", "panels"] }
symbols = { constant_map = "whole" }
launch = { call = "k(p, panels, both)", grid = "n", block = 64 }
reference = { y = "2 * np.stack([w, x.reshape(8, n, 8).swapaxes(0, 1)])[[0, 1, 0, 1, 1, 0]]" }
cases = [{ n = 3 }]
bench = [{ n = 64 }]

[tensor_maps]
panels = { buffer = "x", shape = ["n", 8, 8], strides = [8, "x.stride(0)", 1], box = [1, 8, 8] }
whole = { buffer = "w", box = [1, 8, 8] }
"""

POINTERS = """
struct Lists { const float* own[2]; const float* named[2]; float** rows; };

__global__ void k(const float* const* terms, const int* weights, Lists lists, float2 ends, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float sum = ends.x * lists.own[1][i] + ends.y * lists.named[0][i];
    for (int term = 0; term < 3; ++term)
      if (terms[term]) sum += weights[term] * terms[term][i];
    lists.rows[blockIdx.x][i] = sum + blockIdx.x;
  }
}
"""
POINTERS_RECIPE = """
args = ["a: f32[n]", "b: f32[n]", "c: optional f32[n]", "y: out f32[m, n]", "s: f32 = 0.5"]
structs = { lists = { own = ["a", "b"], named = "pair", rows = "rows" } }
launch = { call = "k(terms, weights, lists, ends, n)", grid = "m", block = 32 }
reference = { y = "(1 + 3) * a + (2 + s) * b + (0 if c is None else n * c) + np.arange(m)[:, None]" }
cases = [{ n = 5, m = 130 }]
bench = [{ n = 4096, m = 64 }]

[arrays]
terms = ["a", "b", "c"]
weights = [1, 2, "n"]
pair = ["a", 0]
ends = ["s", 3]
rows = { slices = "y" }
"""

# A struct behind a pointer, in an array, in a variable and in another struct, by value and by pointer.
STRUCTS = """
struct Term { const float* x; short weight; double unset; };
struct Params { char flag; Term own; const Term* pointed; Term pair[2]; float* y; long long n; };
__constant__ Term constant_terms[3];
__constant__ const Term* constant_pointer;

__device__ float at(const Term& term, int i) { return term.weight * term.x[i] + term.unset; }

__global__ void k(const Params* __restrict__ params, const Term* terms) {
  const Params p = *params;
  for (int i = threadIdx.x; i < p.n; i += blockDim.x)
    p.y[i] = at(p.own, i) + 10 * at(*p.pointed, i) + 100 * at(p.pair[1], i) + at(terms[2], i) +
             at(constant_terms[1], i) + at(*constant_pointer, i) + p.flag;
}
"""
STRUCTS_RECIPE = """
args = ["a: f32[n]", "b: f32[n]", "y: out f32[n]"]
arrays = { two = ["first", "second"], three = ["first", "first", "second"] }
symbols = { constant_terms = "two", constant_pointer = "first" }
launch = { call = "k(p, three)", grid = 1, block = 32 }
reference = { y = "2 * 2 * a + (10 + 100 + 1 + 1) * n * b" }
cases = [{ n = 5 }]
bench = [{ n = 4096 }]

[structs]
p = { own = "first", pointed = "second", pair = "two", y = "y", n = "n" }
first = { x = "a", weight = 2 }
second = { x = "b", weight = "n" }
"""

# These have the names and the layouts of the libraries' own types.
LIBRARIES = """
#include <cuda_fp16.h>
#include <cuda/std/complex>
namespace c10 {
struct alignas(2) Half { unsigned short x; };
struct alignas(2) BFloat16 { unsigned short x; };
struct Float8_e4m3fn { unsigned char x; };
template <class T> struct alignas(2 * sizeof(T)) complex { T real_, imag_; };
}
namespace at { using Half = c10::Half; }
namespace cutlass { struct alignas(2) bfloat16_t { unsigned short storage; }; }
struct OwnHalf { unsigned short bits; };
"""
TYPES = (
    LIBRARIES
    + """
using Complex = cuda::std::complex<float>;
__device__ __half plain(at::Half value) { return __ushort_as_half(value.x); }

__global__ void k(const int4* x, at::Half scale, OwnHalf shift, at::Half* y, const Complex* z,
                  Complex turn, void* turned) {
  const int4 eight = x[threadIdx.x];
  for (int i = 0; i < 8; ++i) {
    const __half value = reinterpret_cast<const __half*>(&eight)[i];
    const __half result = __hfma(value, plain(scale), __ushort_as_half(shift.bits));
    y[8 * threadIdx.x + i].x = __half_as_ushort(result);
  }
  const Complex own = z[threadIdx.x];
  static_cast<float2*>(turned)[threadIdx.x] = {own.real() * turn.real() - own.imag() * turn.imag(),
                                               own.real() * turn.imag() + own.imag() * turn.real()};
}
"""
)
TYPES_RECIPE = """
args = ["x: f16[8 * n]", "scale: f16", "shift: f16", "y: out f16[8 * n]", "z: complex f32[n]", "re: f32",
        "turned: out complex f32[n]"]
arrays = { turn = ["re", 2] }
launch = { call = "k(x, scale, shift, y, z, turn, turned)", grid = 1, block = "n" }
"""


def as_tensors(device, *arrays):
    torch = pytest.importorskip("torch")
    return [torch.from_numpy(array).to(device) for array in arrays]


KINDS = {
    "maps": (MAPS, MAPS_RECIPE),
    "pointers": (POINTERS, POINTERS_RECIPE),
    "structs": (STRUCTS, STRUCTS_RECIPE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_copy_through_the_maps_and_follow_the_pointers(box, device, kind):
    box.kernel(*KINDS[kind])
    outcome = box.json("verify", "k.toml", "--device", device)
    assert (outcome.code, set(outcome.statuses)) == (0, {"pass"}), outcome.out + outcome.err
    assert "warning" not in outcome.err
    if device == "cuda":
        timed = box.json("bench", "k.toml")
        assert timed.code == 0, timed.out + timed.err


def test_the_cpu_device_checks_the_bounds_of_an_array_and_of_what_it_points_to(box):
    box.kernel(POINTERS, POINTERS_RECIPE.replace('"b", "c"]', '"b"]'))
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 1 and "the array `terms`" in outcome.out + outcome.err
    box.kernel(POINTERS, POINTERS_RECIPE.replace('"b: f32[n]"', '"b: f32[n - 1]"'))
    box.edit("k.toml", "(2 + s) * b", "b.sum()")
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 1 and "`b` (f32[4])" in outcome.out + outcome.err


def test_a_struct_behind_a_pointer_has_its_bounds_and_its_members_checked(box):
    box.kernel(STRUCTS, STRUCTS_RECIPE.replace("k(p, three)", "k(p, second)"))
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 1 and "the struct `second" in outcome.out + outcome.err
    for old, new, said in (
        ('x = "b"', "x = 1.5", "`1.5` is a float, but the member `x` is `float*`"),
        ('pair = "two"', 'pair = "three"', "with room for 2"),
        ('own = "first"', 'own = "two"', "`two` is an array of structs, but the member `own`"),
        ('x = "b"', 'z = "b"', "cannot set the member `z`"),
    ):
        box.kernel(STRUCTS, STRUCTS_RECIPE.replace(old, new))
        outcome = box.run("compile", "k.toml")
        assert outcome.code == 2 and said in outcome.err and "k.toml:" in outcome.err


def test_nvcc_takes_the_overload_whose_structs_are_behind_a_reference_and_a_pointer(box):
    source = STRUCTS.replace("Params* __restrict__ params", "Params& params").replace("*params", "params")  # fmt: skip
    box.kernel(source + "__global__ void k(const float* x, int n) {}", STRUCTS_RECIPE, "k.cu")
    assert set(box.json("verify", "k.toml", "--device", "cpu", "--no-edges").statuses) == {"pass"}


def test_libraries_types_and_complex_arrays_reach_the_kernel(box, device):
    box.kernel(TYPES, TYPES_RECIPE)
    kernel = kbuild.load("k.toml", device=device)
    x = np.arange(24, dtype=np.float16)
    z = np.array([1 + 2j, -3j, 4], np.complex64)
    y, turned = kernel(x, 0.5, 3, z, 5)
    assert np.array_equal(y, x / 2 + 3) and np.array_equal(turned, z * (5 + 2j))
    assert turned.dtype == np.complex64
    with pytest.raises(ValueError, match="`z` is float32, and must be complex64"):
        kernel(x, 0.5, 3, z.real.copy(), 5)
    if device == "cuda":
        x, z = as_tensors(device, x, z)
        for _ in range(4):  # The later calls take the shortcut.
            assert (kernel(x, 0.5, 3, z, 5)[1] == z * (5 + 2j)).all()
        with pytest.raises(ValueError, match="resolve_conj"):
            kernel(x, 0.5, 3, z.conj(), 5)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["load", "wheel", "c"])
@pytest.mark.parametrize("kind", ["maps", "pointers"])
def test_calls_on_several_streams_and_in_graphs_keep_their_own_tables(box, monkeypatch, torch, kind, way):  # fmt: skip
    if kind == "maps":
        box.kernel(MAPS, MAPS_RECIPE)
        shapes, numbers = [(8, 24), (3, 8, 8), (6, 3, 8, 8)], {"n": 3}

        def wanted(x, w):
            return 2 * torch.stack([w, x.reshape(8, 3, 8).swapaxes(0, 1)])[[0, 1, 0, 1, 1, 0]]
    else:
        box.kernel(POINTERS, POINTERS_RECIPE)
        shapes, numbers = [(5,), (5,), (5,), (300, 5)], {"n": 5, "m": 300}

        def wanted(a, b, c):
            return 4 * a + 2.5 * b + 5 * c + torch.arange(300, device="cuda")[:, None]

    call = gpu_caller(box, monkeypatch, torch, way, f"kinds_{kind}_{way}", numbers)
    sets = [[torch.randn(shape, device="cuda") for shape in shapes] for _ in range(6)]
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for index, tensors in enumerate(sets[:4]):
        with torch.cuda.stream(streams[index % 2]):
            call(*tensors)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(*sets[4])
        call(*sets[5])
    call(*sets[0])  # This changes all that the host holds of a call.
    for _ in range(2):
        sets[4][0].normal_()
        graph.replay()
        torch.cuda.synchronize()
        for *inputs, y in sets:
            torch.testing.assert_close(y, wanted(*inputs), rtol=1e-5, atol=1e-4)


def gpu_caller(box, monkeypatch, torch, way, name, numbers):
    """Return a function that takes the recipe's buffers, and calls it on the current stream."""
    if way == "load":
        kernel = kbuild.load("k.toml")
        return lambda *tensors: kernel(*tensors[:-1], y=tensors[-1])
    box.edit("k.toml", "args =", "allocate_scratch = true\nargs =")
    packed = box.json("pack", "k.toml", "--name", name, "--version", "1", "--allow-unverified")
    assert packed.code == 0, packed.err
    if way == "wheel":
        monkeypatch.syspath_prepend(box.folder / packed.json["wheel"])
        kernel = __import__(name).k
        return lambda *tensors: kernel(*tensors[:-1], y=tensors[-1])
    source = f"{packed.json['library']}/{name}.c"
    gcc = ["gcc", "-shared", "-fPIC", f"-I{INCLUDE}", source, "-lm", "-o", f"{name}.so"]
    subprocess.run(gcc, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    function = getattr(ctypes.CDLL(str(box.folder / f"{name}.so")), f"{name}_k")

    def call(*tensors):
        arguments = c_arguments([tensor.data_ptr() for tensor in tensors], numbers)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert function(*arguments, None, ctypes.c_size_t(0), stream) == 0

    return call


def c_arguments(addresses, numbers):
    scalars = [ctypes.c_float(0.5)] if "m" in numbers else []
    return *map(ctypes.c_void_p, addresses), *scalars, *map(ctypes.c_int64, numbers.values())


def config_of(box):
    return configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90, "a"))


def build(box):
    return Builder(lambda _: Cache(box.cache)).build_one(config_of(box))


@pytest.mark.parametrize("kind", KINDS)
def test_commands_wheels_and_c_give_the_driver_the_same_bytes(box, recorder, monkeypatch, kind):
    if kind == "maps":
        box.kernel(MAPS, MAPS_RECIPE)
        shapes, numbers = {"x": (8, 24), "w": (3, 8, 8), "y": (6, 3, 8, 8)}, {"n": 3}
    elif kind == "structs":
        source = re.sub(r"at\(\*?constant_\S+ i\)", "0", STRUCTS)
        box.kernel(source, re.sub("symbols = .*", "", STRUCTS_RECIPE))
        shapes, numbers = {"a": (5,), "b": (5,), "y": (5,)}, {"n": 5}
    else:  # Its `terms` are too many for one launch of the writer.
        recipe = POINTERS_RECIPE.replace('["a", "b", "c"]', json.dumps(["a", "b", "c"] * 43))
        box.kernel(POINTERS, recipe.replace("block = 32", "block = 32, overlap_stream = true"))
        shapes, numbers = {"a": (5,), "b": (5,), "c": (5,), "y": (300, 5)}, {"n": 5, "m": 300}
    package = Package(box, recorder, monkeypatch, f"kinds_{kind}", ["k.toml", "--arch", "sm_90a"])
    for symbol, sizes in ((tables.WRITE_WORDS, [8, 8, 1024]), (tables.WRITE_STEPS, [8] * 4)):
        for index, size in enumerate(sizes):
            recorder.cuda.set_size(symbol.encode(), index, size)
    addresses = {name: (1 + index) << 44 for index, name in enumerate(shapes)}
    *inputs, y = (Array(shape, address=addresses[name]) for name, shape in shapes.items())

    def requests(call):
        """What the driver is asked to do, with each address in scratch counted from the first."""
        call()
        notes = [note for note in recorder.notes() if note[0] in ("launch", "fill32")]
        start = next(int.from_bytes(bytes.fromhex(n[8]), "little") for n in notes if n[0] == "launch")  # fmt: skip

        def relative(word):
            address = int.from_bytes(bytes.fromhex(word[0]), "little")
            return f"<{address - start}>" if SCRATCH <= address < 2 * SCRATCH else word[0]

        return [[re.sub(r"[0-9a-f]{16}", relative, word) for word in note[2:]] for note in notes]

    built = build(box)
    program = bind(make_plan(config_of(box), numbers, CARDS["H100"]), built)
    loaded = CudaProgram(driver.gpu(0).module(program.work.image), program, 0)
    wanted = requests(lambda: loaded.enqueue(addresses))
    for is_capturing in (0, 0, 1):
        recorder.cuda.set_capturing(is_capturing)
        assert requests(lambda: package.wheel.k(*inputs, y=y)) == wanted
    assert requests(lambda: package.call_c("k", *c_arguments(addresses.values(), numbers))) == wanted  # fmt: skip

    def words(text):
        return list(np.frombuffer(bytes.fromhex(text), np.uint64))

    if kind == "pointers":
        first, second, _, rows, kernel = wanted
        assert words(first[-1])[:4] == [addresses[name] for name in "abca"]
        assert second[6] == "<1024>" and words(second[-1])[:2] == [addresses["c"], 0]
        assert rows[2] == "3,1,1" and words("".join(rows[7:])) == [300, addresses["y"], 20]
        assert kernel[5] == ""  # It must not overlap the launch that writes its table.
    elif kind == "structs":
        pointed, params, three, kernel = wanted
        assert words(pointed[-1])[:4] == [addresses["b"], 5, 0, 0]
        assert pointed[6] in params[-1] and kernel[6:] == [params[6], three[6]]
        assert words(three[-1])[:9:3] == [addresses[name] for name in "aab"]
    else:  # The stand-in's map has the address, and then each axis's size, box and stride.
        panels = words(wanted[-3][-1])
        assert (panels[0], panels[7:16]) == (addresses["x"], [8, 8, 96, 8, 8, 32, 3, 1, 0])


def test_the_kernels_that_write_tables_assemble(box):
    box.kernel("__global__ void k() {}", "args = []\nlaunch = { grid = 1, block = 1 }")
    job = build(box).job
    assembled = job.compiler.assemble(box.folder, tables.PTX, Arch(90), job.flags)
    assert assembled.output, assembled.log


FITS, UNCHECKED = "fits", "cannot be checked"
SIGNATURES = [
    *((f"{c}*", "f16[n]", FITS) for c in ("const int4", "uint4", "uint2", "char", "unsigned char")),
    ("int4*", "f64[n]", FITS),
    ("float&", "f32[1]", FITS),
    ("const float&", "f32", "`x` is f32, but"),
    ("void*", "f16[n]", UNCHECKED),
    ("float4*", "bf16[n]", UNCHECKED),
    ("unsigned*", "f16[n]", UNCHECKED),
    ("unsigned short*", "bf16[n]", UNCHECKED),
    ("float*", "f16[n]", "declare it as f32"),
    ("int*", "f32[n]", "declare it as i32"),
    ("unsigned*", "i32[n]", "declare it as u32"),
    ("__half2*", "bf16[n]", "declare it as f16"),
    ("const at::Half* __restrict__", "f16[n]", FITS),
    ("at::Half*", "u16[n]", UNCHECKED),
    ("c10::BFloat16*", "f16[n]", "declare it as bf16"),
    ("cutlass::bfloat16_t", "bf16", FITS),
    ("cutlass::bfloat16_t", "f32", "declare it as bf16"),
    ("c10::Float8_e4m3fn*", "u8[n]", UNCHECKED),
    ("c10::Float8_e4m3fn*", "f16[n]", "declare it as f8e4m3"),
    ("OwnHalf", "f32", "give its members in `structs`"),
    ("c10::complex<double>*", "complex f64[n]", FITS),
    ("cuda::std::complex<float>*", "f32[n, 2]", FITS),
    ("cuda::std::complex<float>*", "complex f64[n]", "declare it as f32"),
    ("cuda::std::complex<float>", "f32", "list its real and imaginary parts in `arrays`"),
    ("float2*", "complex f32[n]", FITS),
    ("float**", "f32[n]", "list the buffers in `arrays`"),
    ("float**", "u64[n]", UNCHECKED),
    ("const float* const* __restrict__", "two of f32[n]", FITS),
    ("at::Half* __restrict__*", "two of f16[n]", FITS),
    ("int4**", "two of f16[n]", UNCHECKED),
    ("float**", "two of f16[n]", "whose items are `float*`"),
    ("float*", "two of f32[n]", "whose items are `float`"),
    ("float", "two of f32", "with room for 1"),
    ("OwnHalf*", "two of f32[n]", "`both` is an array, but"),
]


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_which_parameter_takes_which_argument(box, compiler):
    parameters = ", ".join(parameter for parameter, _, _ in SIGNATURES)
    zeros = ", ".join("0" for _ in SIGNATURES)
    head = f'compiler = "{compiler}"\n'
    launch = 'launch = {{ call = "k({})", grid = 1, block = 1 }}\n'
    box.kernel(f"{LIBRARIES}\n__global__ void k({parameters}) {{}}", f"{head}args = []\n{launch.format(zeros)}")  # fmt: skip
    (made,) = Builder(lambda _: Cache(box.cache)).build([config_of(box)])
    artifact = made.built.artifact  # The call is refused, since zeros fit few of these.
    (kernel,) = artifact.kernels
    # A verdict's key hashes the cubin, so asking for the types' names must leave nothing in it.
    assert not re.search(r"KbBehind|KbAlignOf|KbAlignI\w*bfloat16_t|kbuild_target", artifact.ptx)
    for (parameter, declared, wanted), found in zip(SIGNATURES, kernel.parameters, strict=True):
        passed = "both" if declared.startswith("two of") else "x"
        recipe = f'args = ["x: {declared.removeprefix("two of ")}"]\narrays = {{ both = ["x", "x"] }}\n'  # fmt: skip
        box.kernel("", recipe + launch.format(passed))
        alone = replace(artifact, kernels=(replace(kernel, parameters=(found,)),))
        try:
            said = " ".join(check_calls(config_of(box), alone)) or FITS
        except RecipeError as error:
            said = str(error)
        assert wanted in said, (parameter, declared)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('[8, "x.stride(0)", 1]', "[8, 1]", "`panels` has 3 axes, and 2 strides"),
        ('[8, "x.stride(0)", 1]', "[8, 28, 1]", "`panels` spans 220 elements, and `x` has 192"),
        ('[8, "x.stride(0)", 1]', "[6, 24, 1]", "multiples of 16 bytes"),
        ('[8, "x.stride(0)", 1]', "[8, 24, 2]", "a last one of 1"),
        ('[8, "x.stride(0)", 1]', "[-8, 24, 1]", "a stride of `panels`"),
        ('["whole", "panels"]', '["whole", "x"]', "can hold nothing else"),
        ('["whole", "panels"]', '["both"]', "cannot hold an array"),
        ('["whole", "panels"]', '["p", "x"]', "an array of structs can hold nothing else"),
        ("scale = 2", 'scale = "p"', "`p` contains itself: p -> p"),
        ('["whole", "panels"]', "[]", "is empty"),
        ('["whole", "panels"]', '"x"', "a list such as"),
        ('["whole", "panels"]', '["z"]', "unknown name `z`"),
        ('["whole", "panels"]', '{ slices = "n" }', "not a buffer with an axis"),
        ('"x: f32', '"x: complex f32', "cannot have strides"),
        ('"w: f32', '"w: complex f16', "are f32 or f64, not f16"),
        ('"w: f32', '"w: complex64', "write `complex f32[n]`"),
        ('"w: f32[n, 8, 8]', '"w: complex f32', "only a buffer can be `complex`"),
    ],
)
def test_a_bad_map_array_or_complex_buffer_is_refused(box, old, new, said):
    box.kernel(MAPS, MAPS_RECIPE.replace(old, new))
    outcome = box.run("plan", "k.toml", "--set", "n=3")
    assert outcome.code == 2 and said in outcome.err and "k.toml:" in outcome.err


def test_a_plan_shows_and_hashes_its_maps_and_arrays(box):
    box.kernel(MAPS, MAPS_RECIPE)
    shown = box.json("plan", "k.toml", "--set", "n=3").only
    assert shown["structs"]["both"] == {"[0]": "whole", "[1]": "panels"}
    assert {each["name"]: each.get("strides") for each in shown["tensor_maps"]} == {"panels": [8, 24, 1], "whole": None}  # fmt: skip
    digests = set()
    for old, new in (("", ""), ("strides = [8", "strides = [4"), ('["whole", ', '["panels", ')):
        box.kernel(MAPS, MAPS_RECIPE.replace(old, new))
        digests.add(plan_digest(make_plan(config_of(box), {"n": 3}, CARDS["H100"])))
    assert len(digests) == 3


def test_a_map_in_global_memory_without_its_fence_gets_a_warning(box):
    box.kernel(re.sub(r".*fence.proxy.tensormap.*\n", "", MAPS), MAPS_RECIPE)
    for _ in range(2):  # The second time, the warning comes from the cache.
        outcome = box.run("compile", "k.toml")
        assert outcome.code == 0 and "`panels` is in global memory, and no kernel acquires" in outcome.err  # fmt: skip
    box.edit("k.toml", '"x: f32[8, 8 * n]"', '"x: f32[8, 8 * n]", "z: f32[n]"')
    box.edit("k.toml", "scale = 2", 'scale = "z"')  # The artifact is the same, and the call is not.
    assert "`z` is f32[n], but the member `scale`" in box.run("compile", "k.toml").err


def test_a_texture_or_a_surface_is_refused_before_any_launch(box):
    source = """
    __device__ __noinline__ float fetch(cudaTextureObject_t t) { return tex1Dfetch<float>(t, 0); }
    __global__ void reads(cudaTextureObject_t image, float* y) { *y = fetch(image); }
    __global__ void writes(cudaSurfaceObject_t image, float* y) { surf1Dwrite(*y, image, 0); }
    __global__ void plain(unsigned long long image, float* y) { *y = 1; }
    """
    recipe = """
    args = ["image: {}", "y: out f32[1]"]
    launch = {{ call = "{}", grid = 1, block = 1 }}
    reference = {{ y = "np.ones(1)" }}
    cases = [{{}}]
    """
    box.kernel(source, recipe.format("f32[4]", "reads"))
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 2
    assert "`reads` uses a texture, and kbuild cannot make one: it takes `cudaTextureObject_t image`" in outcome.err  # fmt: skip
    box.kernel(source, recipe.format("u64 = 0", "writes"))
    with pytest.raises(kbuild.KbuildError, match="`writes` uses a surface"):
        kbuild.load("k.toml", device="cpu")()
    box.kernel(source, recipe.format("u64 = 0", "plain"))
    assert box.run("compile", "k.toml").code == 0


def test_a_reference_and_data_work_on_complex_numbers(box, device):
    source = """
    #include <cuda/std/complex>
    using Complex = cuda::std::complex<float>;
    __global__ void k(const Complex* a, const Complex* b, Complex* y) {
      const Complex u = a[threadIdx.x], v = b[threadIdx.x];
      y[threadIdx.x] = {u.real() * v.real() + u.imag() * v.imag(), u.imag() * v.real() - u.real() * v.imag()};
    }
    """
    recipe = """
    args = ["a: complex f32[32]", "b: complex f32[32]", "y: out complex f32[32]"]
    launch = { grid = 1, block = 32 }
    reference = { y = "a * b.conj()" }
    cases = [{ b = "np.exp(1j * np.angle(a))" }]
    """
    box.kernel(source, recipe)
    assert box.json("verify", "k.toml", "--device", device).statuses == ["pass"]
    box.edit("k.toml", "b.conj()", "b")
    assert box.run("verify", "k.toml", "--device", device).code == 1

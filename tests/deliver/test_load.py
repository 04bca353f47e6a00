"""`kbuild.load`: on the CPU device, against a driver that only records, and on a GPU."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from recording import SCRATCH, Array
from tunable import STRUCTS, STRUCTS_RECIPE

import kbuild
from kbuild.build.cache.store import Cache
from kbuild.hardware.target import CARDS
from kbuild.recipe.model import Project
from kbuild.runtime.dtypes import DTYPES

SOURCE = """
    __global__ void k(float2* y, const float2* x, float a, int n, int* count) {
      const int i = blockIdx.x * 64 + threadIdx.x;
      if (i < n) y[i] = {a * x[i].x, a * x[i].y}, atomicAdd(count, 1);
    }
"""
RECIPE = """
    args = ["y: out f32[2 * n]", "x: f32[2 * n]", "a: f32", "n: i32", "count: out zero i32[1]"]
    require = ["n != 7"]
    launch = { grid = "cdiv(n, 64)", block = 64 }
"""


@pytest.fixture
def scale(box):
    box.kernel(SOURCE, RECIPE)
    return "k.toml"


def test_numpy_arrays_in_every_form_of_call(scale, device):
    kernel, x = kbuild.load(scale, device=device), np.arange(200, dtype=np.float32)
    for y, count in (
        kernel(x, 2),
        kernel(a=np.float64(2), x=x),
        kernel(x, np.array(2.0)),
        kernel(None, x, 2.0, n=100),
    ):
        assert (y.tolist(), count.tolist()) == ((2 * x).tolist(), [100])
    whole = np.zeros(400, np.float32)
    assert kernel(strided := whole[::2], x[::-1], a=1)[0] is strided
    assert whole[:4].tolist() == [199, 0, 198, 0]
    assert [each.tolist() for each in kernel(x[:0], 1)] == [[], [0]]
    x.flags.writeable = False
    with pytest.raises(kbuild.ArgumentError, match="`y` is written to, and is read-only"):
        kernel(x, x, 1)


def test_a_shipped_recipe_takes_its_dtype_from_the_arrays(box, shared_cache, device):
    kernel, x = kbuild.load("row_max", device=device), np.eye(3, 50, 7)
    for dtype in (np.float32, np.int32):
        values, indices = kernel(x.astype(dtype))
        assert (values.dtype, values.tolist(), indices.tolist()) == (dtype, [1] * 3, [7, 8, 9])
    with pytest.raises(kbuild.ArgumentError, match=r"row_max: `x` is int32, and must be float32$"):
        kbuild.load("row_max", device=device, T="f32")(x.astype(np.int32))
    with pytest.raises(kbuild.ArgumentError, match="an empty axis has no maximum"):
        kernel(np.zeros((4, 0), np.float32))


def test_a_dimension_that_no_shape_tells_is_passed_by_name(box):
    recipe = (
        'args = ["y: out i32[cdiv(n, 2)]", "n: i32"]\nlaunch = { grid = "cdiv(n, 2)", block = 1 }'
    )
    box.kernel("__global__ void k(int* y, int n) { y[blockIdx.x] = n; }", recipe)
    kernel = kbuild.load("k.toml", device="cpu")
    assert kernel(n=5).tolist() == [5, 5, 5]
    with pytest.raises(
        kbuild.ArgumentError, match="cannot infer `n` from the arrays' shapes; pass `n=`"
    ):
        kernel()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"recipe": "row_mux"}, "did you mean `row_max`?"),
        ({"T": "f8"}, "has no variant T=f8"),
        ({"rows": 4}, "`rows` is not a variant or a param"),
        ({"device": "tpu"}, "unknown device `tpu`"),
    ],
)
def test_a_bad_load_is_refused(box, arguments, said):
    with pytest.raises(kbuild.KbuildError) as refusal:
        kbuild.load(arguments.pop("recipe", "row_max"), **{"device": "cpu", **arguments})
    assert said in str(refusal.value)


@pytest.fixture
def recorded(box, recorder):
    def load(recipe, **choices):
        recorder.become(CARDS["H100"])
        kernel = kbuild.load(recipe, device="cuda", **choices)
        recorder.learn(Cache.choose(None, Project()).entries())
        return kernel

    return load


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"x": Array([8], "f16")}, "`x` is float16, and must be float32"),
        ({"x": Array([2, 4])}, "`x` has 2 axes, and needs 1"),
        ({"x": Array([9])}, "`x` has the shape [9], and needs [8] for n=4"),
        ({"y": Array([6])}, "`y` has the shape [6], and needs [8] for n=4"),
        ({"x": Array([8], strides=[2])}, "`x` has strides that are not contiguous"),
        ({"x": Array([8], address=1028)}, "`x` is only aligned to 4 bytes"),
        ({"x": Array([8], address=1026)}, "`x` is off the 4-byte alignment of its elements"),
        ({"y": Array([8], device=1)}, "`y` is on cuda:1, and `x` is on cuda:0"),
        ({"y": np.zeros(8, np.float32)}, "`y` is on the host, and `x` is on cuda:0"),
        ({"x": [1.0] * 8}, "`x` must be an array, and is a list"),
        ({"x": Array([14])}, "`n != 7` does not hold for n=7"),
        ({"x": Array([2**32])}, "n=2147483648 does not fit `i32`"),
        ({"a": "2"}, "`a` must be a number that fits f32, not a str"),
        ({"a": 1e300}, "`a` must be a number that fits f32, not 1e+300"),
        ({"a": None}, "`a` is missing"),
        ({"b": 1}, "it has no argument `b`"),
        ({"stream": "main"}, "`stream` must be a CUDA stream"),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_right_call(scale, shared_cache, recorded, recorder, arguments, said):  # fmt: skip
    kernel, right = recorded(scale), {"x": Array([8]), "a": 2.0, "y": Array([8]), "count": Array([1], "i32")}  # fmt: skip
    kernel(**right)
    recorder.notes()
    with pytest.raises(kbuild.ArgumentError) as refusal:
        kernel(**{**right, **arguments})
    assert said in str(refusal.value) and recorder.notes() == []


def test_a_repeated_call_takes_new_addresses_scalars_and_the_current_stream(scale, recorded, recorder):  # fmt: skip
    kernel = recorded(scale)
    for stream, address, a in (
        (0, 4096, 1.5),
        (77, 8192, -3.0),
        (78, 1 << 40, 0.25),
        (77, 1 << 40, 4),
    ):
        recorder.stream = stream
        y, count = kernel(Array([200], address=address), a)
        fill, launch = recorder.notes()
        assert fill == ["fill", str(stream), str(count.data.ptr), "0", "4"]
        assert (launch[1], launch[4], y.shape) == (str(stream), "2,1,1", (200,))
        assert "".join(launch[-5:]) == struct.pack("<QQfiQ", y.data.ptr, address, a, 100, count.data.ptr).hex()  # fmt: skip


def test_each_new_shape_and_alignment_gets_its_own_launch(scale, recorded, recorder):
    kernel = recorded(scale)
    for n in (*range(8, 3000), 64, 65):  # more shapes than are kept
        y, _ = kernel(Array([2 * n], address=4096 + 8 * (n % 5)), 1.0)
        launch = recorder.notes()[-1]
        assert (launch[4], launch[-2], y.shape) == (f"{-(-n // 64)},1,1", struct.pack("<i", n).hex(), (2 * n,))  # fmt: skip


@pytest.mark.parametrize("name", ["row_max", "gemm_bf16"])
def test_shapes_that_take_turns_get_the_launches_that_they_get_alone(shared_cache, recorded, recorder, name):  # fmt: skip
    def launches(kernel, rows):
        if name == "row_max":
            kernel(Array([rows, 2**20]), Array([rows]), Array([rows], "i64"))
        else:
            arrays = ([rows, 4096], [512, 4096], [0], [rows, 512])
            kernel(*(Array(shape, "bf16", 1 + i << 44) for i, shape in enumerate(arrays)))
        return [note for note in recorder.notes() if note[0] == "launch"]

    params = (
        {"HEIGHT": 128} if name == "gemm_bf16" else {}
    )  # one configuration, whatever the lock has
    kernel, counts = recorded(name, **params), (2, 3, 4096, 4000)
    for rows in counts:  # scratch stays where it is, once it has grown to its full size
        launches(kernel, rows)
    alone = {rows: launches(kbuild.load(name, device="cuda", **params), rows) for rows in counts}
    for rows in (2, 3, 3, 2, 4096, 2, 4000, 4096, 3):
        assert launches(kernel, rows) == alone[rows]


def test_a_scalar_in_parentheses_is_not_kept_from_an_earlier_call(box, recorded, recorder):
    launch = 'launch = { call = "k(x, (a))", grid = 1, block = 1 }'
    box.kernel("__global__ void k(float* x, float a) {}", f'args = ["x: inout f32[1]", "a: f32"]\n{launch}')  # fmt: skip
    kernel = recorded("k.toml")
    for a in (1.0, 2.0, 3.0):
        kernel(Array([1]), a)
        assert recorder.notes()[-1][-1] == struct.pack("<f", a).hex()


def test_a_size_that_is_a_bool_allocates_as_an_integer(box, recorded):
    box.kernel("__global__ void k(const float* x, float* y) {}", 'args = ["x: f32[n]", "y: out f32[max(n > 3, 1)]"]\nlaunch = { grid = 1, block = 1 }')  # fmt: skip
    assert repr(recorded("k.toml")(Array([5])).shape) == "(1,)"


def test_a_nan_stays_a_nan_as_a_bf16_scalar(box, device):
    source = "__global__ void k(float* y, __nv_bfloat16 a) { *y = __bfloat162float(a); }"
    box.kernel(source, 'args = ["y: out f32[1]", "a: bf16"]\nlaunch = { grid = 1, block = 1 }')
    kernel = kbuild.load("k.toml", device=device)
    for bits in (0x7FFFFFFF, 0xFFFFFFFF):
        assert np.isnan(kernel(np.uint32(bits).view(np.float32))[0])
    assert kernel(np.finfo(np.float32).max).tolist() == [np.inf]


def test_fp8_arrays_of_numpy_and_torch(box, device):
    source = "__global__ void k(const __nv_fp8_e4m3* x, __nv_fp8_e5m2* y) { y[blockIdx.x] = __nv_fp8_e5m2(2 * float(x[blockIdx.x])); }"
    box.kernel(source, 'args = ["x: f8e4m3[n]", "y: out f8e5m2[n]"]\nlaunch = { grid = "n", block = 1 }')  # fmt: skip
    kernel, values = kbuild.load("k.toml", device=device), [0.5, -3.0, 448.0]
    y = kernel(np.array(values, DTYPES["f8e4m3"].numpy))
    assert (str(y.dtype), y.astype(float).tolist()) == ("float8_e5m2", [1, -6, 896])
    if device == "cuda":
        torch = pytest.importorskip("torch")
        for _ in range(3):
            y = kernel(torch.tensor(values, device="cuda").to(torch.float8_e4m3fn))
            assert (y.dtype, y.float().tolist()) == (torch.float8_e5m2, [1, -6, 896])


def test_a_scalar_that_the_plan_depends_on_gets_its_own_plan(box, recorded, recorder):
    box.kernel(SOURCE, RECIPE.replace("cdiv(n, 64)", "2 if a > 0 else 3"))
    kernel, x = recorded("k.toml"), Array([8])
    for a in (1.0, -1.0, 1.0, -1.0):
        kernel(x, a), kernel(x, a=a), kernel(None, x, a, None, stream=None)
    assert [note[4][0] for note in recorder.notes() if note[0] == "launch"] == list("222333" * 2)


def test_a_repeated_call_puts_its_own_addresses_in_a_struct(shared_cache, recorded, recorder):
    kernel = recorded("row_max", T="f32")
    memory = 2**40
    for address in (memory, memory + 4096, memory + 8192, memory):
        kernel(Array([2, 64], address=address))
        assert struct.pack("<Q", address).hex() in recorder.notes()[-1][8]


def test_each_stream_has_its_own_scratch_and_a_graph_owns_its_own(shared_cache, recorded, recorder):
    kernel = recorded("row_max", T="f32", **{"reduction.finish": "last-block"})

    def call(stream, rows=2):
        recorder.stream = stream
        kernel(Array([rows, 2**20]))
        *others, launch = sorted(recorder.notes(), key=lambda note: note[0] == "launch")
        words = np.frombuffer(bytes.fromhex(launch[8]), "<u8").tolist()  # the kernel's first struct
        return [note[0] for note in others], {word for word in words if word >= SCRATCH}

    (first, own), (second, other) = call(1), call(2)
    assert first == second == ["allocate", "fill"] and len(own) == 2 and not own & other
    assert call(1) == ([], own)
    assert call(1, rows=300)[0] == ["free", "allocate", "fill"]
    recorder.cuda.set_capturing(2)
    made, of_graph = call(2)
    assert made == ["allocate", "fill", "synchronize"] and not of_graph & (own | other)
    assert call(2) == ([], of_graph)
    assert call(2, rows=300)[0] == call(1)[0] == made  # The earlier nodes keep their memory.
    recorder.cuda.set_capturing(3)
    assert call(2)[0] == made
    recorder.cuda.end_graph(3)
    recorder.cuda.set_capturing(4)
    assert call(2)[0] == ["free", "synchronize", *made]
    recorder.cuda.set_capturing(0)
    assert call(2) == ([], other)


def test_any_dlpack_array_is_taken_without_a_copy(scale, recorded, recorder):
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            told.append(stream)
            return self.array.__dlpack__()

    kernel, told, x = recorded(scale), [], np.zeros(16, np.float32)
    count = Foreign(np.zeros(1, np.int32))
    kernel(Foreign(x[8:]), Foreign(x[:8]), 1, count)
    _, launch, last = recorder.notes()
    assert launch[-5:-3] == [struct.pack("<Q", x.ctypes.data + at).hex() for at in (32, 0)]
    assert (last, told) == (["synchronize", "0"], [1, 1, 1])
    with pytest.raises(kbuild.ArgumentError, match="`x` has strides"):
        kernel(Foreign(x[8:]), Foreign(x[::2]), 1, count)
    with pytest.raises(kbuild.ArgumentError, match="`y`: a Foreign cannot be allocated here"):
        kernel(Foreign(x), 1)


def test_torch_compile_traces_the_op_without_a_break(scale, shared_cache, device, torch):
    row_max, saxpy = (kbuild.load(name, device=device).torch_op() for name in ("row_max", "saxpy"))

    def model(x):
        values, indices = row_max(x.sin())
        return saxpy(2.0, values, y=indices.float()) + 1

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, cols in ((5, 300), (9, 70)):
        x = torch.randn(rows, cols, device=device)
        values, indices = x.sin().max(1)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 9 else "default"):
            torch.testing.assert_close(compiled(x), 2 * values + indices + 1)
    torch.library.opcheck(row_max.op, (x,))
    torch.library.opcheck(saxpy.op, (2.0, x[0].clone(), x[1].clone()))


@pytest.mark.gpu
def test_torch_tensors_on_streams_and_threads_at_once(box, shared_cache, torch):
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    row_sum = kbuild.load("row_sum", T="f32", **{"reduction.finish": "last-block"})
    row_max, weigh, shared = kbuild.load("row_max"), kbuild.load("k.toml"), torch.cuda.Stream()

    def work(index):
        with torch.cuda.stream(shared if index % 2 else torch.cuda.Stream()):
            x = torch.randint(index + 2, (index + 1, 2**20), device="cuda").float()
            v = torch.full((2,), float(index), device="cuda")
            torch.cuda._sleep(20_000_000)  # so that the streams' calls pile up, and then overlap
            x += 1
            got = [(row_sum(x), row_max(x)[1], weigh(x[0, :8], v)) for _ in range(100)]
            wanted = x.sum(1), x.argmax(1), x[0, :8] * index + 4
            return all(
                torch.equal(*pair) for each in got for pair in zip(each, wanted, strict=True)
            )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [True] * 8


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_a_graph(box, shared_cache, torch):
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    row_max, weigh, gemm = map(kbuild.load, ("row_max", "k.toml", "gemm_bf16"))
    x, v = torch.zeros(4, 2**20, device="cuda"), torch.zeros(2, device="cuda")
    a, graph = torch.zeros(256, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values, indices = row_max(x)
        y, c = weigh(values, v), gemm(a, a, a[0, :0])
    for _ in range(3):
        x.normal_(), v.normal_(), a.random_(2)
        graph.replay()
        assert torch.equal(indices, x.argmax(1)) and torch.equal(
            c, (a.float() @ a.T.float()).bfloat16()
        )
        torch.testing.assert_close(y, x.amax(1) * v.repeat(2) + 2)
    for wrong, said in (
        (x.T.contiguous().T, "strides"),
        (x.cpu(), "is on the host"),
        (x.double(), "float64"),
    ):
        assert [row_max(x[:rows])[1].tolist() for rows in (3, 3, 3, 4, 4, 4)][2:4] == [indices[:3].tolist(), indices.tolist()]  # fmt: skip
        with pytest.raises(kbuild.ArgumentError, match=f"`x` .*{said}"):
            row_max(wrong)
    for _ in range(2):
        found = row_max(x, stream=(side := torch.cuda.Stream()))[1]
        side.synchronize()
        assert torch.equal(found, indices)


@pytest.mark.gpu
def test_a_call_finds_its_context_whichever_is_current(box, shared_cache, torch):
    from cuda.bindings import driver

    kernel, x, y = (
        kbuild.load("saxpy"),
        torch.ones(99, device="cuda"),
        torch.zeros(99, device="cuda"),
    )
    for _ in range(3):
        kernel(1.0, x, y)
    with ThreadPoolExecutor(1) as pool:  # a thread with no context
        pool.submit(kernel, 1.0, x, y).result()
    status, other = driver.cuCtxCreate(None, 0, 0)
    kernel(1.0, x, y)
    assert (int(status), int(driver.cuCtxGetCurrent()[1])) == (0, int(other))
    driver.cuCtxDestroy(other)
    assert y.tolist() == [5] * 99

    gemm, a = kbuild.load("gemm_bf16"), torch.ones(512, 64, device="cuda", dtype=torch.bfloat16)
    c = torch.zeros(512, 512, device="cuda", dtype=torch.bfloat16)
    gemm(a[:128], a, a[0, :0], c[:128])
    arguments = a, a, a[0, :0], c
    with ThreadPoolExecutor(1) as pool:  # it has new tensor maps to encode, with no context
        pool.submit(gemm, *arguments).result()
    assert c.unique().tolist() == [64]


@pytest.mark.gpu
def test_cupy_and_jax_arrays(box, shared_cache, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cupy, jnp = pytest.importorskip("cupy"), pytest.importorskip("jax.numpy")
    kernel, x = kbuild.load("row_max"), np.eye(3, 2**20, 7, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for options in ({}, {}, {"stream": stream}):
            indices = kernel(cupy.asarray(x), **options)[1]
            assert isinstance(indices, cupy.ndarray) and indices.tolist() == [7, 8, 9]
    values = jnp.zeros(3, jnp.float32)
    assert kernel(jnp.asarray(x), values, cupy.empty(3, "int64"))[0].tolist() == [1] * 3
    assert kbuild.load("row_sum")(jnp.asarray(x)).tolist() == [1] * 3
    for _ in range(3):
        view = cupy.asarray(x)[:, 5:300]
        assert kernel(view)[1].tolist() == [2, 3, 4]
    with pytest.raises(kbuild.ArgumentError, match="`x` has a negative stride"):
        kernel(view[::-1])


@pytest.mark.gpu
def test_jax_arrays_are_never_written_wrongly(box, shared_cache, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
    row_max, saxpy, x = kbuild.load("row_max"), kbuild.load("saxpy"), jnp.eye(1000, 1024, 7)
    with pytest.raises(kbuild.ArgumentError, match=r"`indices` must be int64.*jax_enable_x64"):
        row_max(x)
    with jax.enable_x64():
        assert row_max(x)[1].tolist() == list(range(7, 1007))
    with pytest.raises(kbuild.ArgumentError, match="`y` is written to, and a JAX array cannot"):
        saxpy(2.0, x[0], x[1])
    sums = jnp.zeros(1000)
    assert not np.asarray(sums).any()
    with pytest.raises(kbuild.ArgumentError, match="`sums` is written to, and JAX would keep"):
        kbuild.load("row_sum")(x, sums)
    with pytest.raises(kbuild.ArgumentError, match="`x` cannot be used"):
        jax.jit(lambda x: row_max(x))(x)


@pytest.mark.gpu
def test_a_dtensor_is_refused_by_name(box, shared_cache, torch):
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    store = torch.distributed.FileStore("store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        row_sum, local = kbuild.load("row_sum"), torch.ones(4, 8, device="cuda")
        x = DTensor.from_local(local, init_device_mesh("cuda", (1,)), [Replicate()])
        for _ in range(3):
            assert row_sum(x.to_local()).tolist() == [8] * 4
            with pytest.raises(
                kbuild.ArgumentError, match="`x` cannot be used: this DTensor has no"
            ):
                row_sum(x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_calls_with_scratch_go_on_while_another_thread_captures(box, shared_cache, torch):
    row_sum = kbuild.load("row_sum", T="f32", **{"reduction.finish": "last-block"})
    x, sums = torch.ones(64, 2**18, device="cuda"), torch.zeros(3, 64, device="cuda")
    side, graph, counter = (
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
        torch.zeros(1, device="cuda"),
    )
    parts = [(x[:2], sums[0, :2]), (x, sums[1])]  # the second needs more scratch than the first
    torch.cuda.synchronize()

    def call():
        for part in parts:
            row_sum(*part, stream=side)
        row_sum(*parts[1], stream=0)
        return row_sum(np.ones((2, 2**18), np.float32), stream=side).tolist()

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        counter += 1
        assert pool.submit(call).result() == [2**18] * 2
        row_sum(x, sums[2])
    graph.replay()
    torch.cuda.synchronize()
    assert (counter.item(), sums.sum(1).tolist()) == (1, [2**19, 2**24, 2**24])

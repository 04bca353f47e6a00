"""Torch peers. With no GPU, torch works on the simulated GPU's memory, and a call takes 500 µs."""

import contextlib
import math
from types import SimpleNamespace

import pytest
from tunable import RECIPE, SOURCE

FILE = ("--shapes", "shapes.txt")
BITS = """
    #include <cuda_fp8.h>
    #include <cuda_bf16.h>
    __global__ void k(const __nv_fp8_e4m3* a, const unsigned* b, const int* c,
                      const unsigned char* d, __nv_bfloat16* y, __nv_fp8_e4m3* z) {
      const int i = threadIdx.x;
      y[i] = float(a[i]) * 8 + float(b[i] >> 28) + c[i] + d[i];
      z[i] = a[i];
    }
"""
BITS_RECIPE = """
    args = ["a: f8e4m3[64]", "b: u32[64]", "c: i32[64]", "d: u8[64]", "y: out bf16[64]", "z: out f8e4m3[64]"]
    launch = { grid = 1, block = 64 }
    data = { b = "rng.integers(2**32, size=shape)", d = "rng.integers(256, size=shape)" }
    reference = { y = "a * 8 + (b >> 28) + c + d", z = "a" }

    [peers.p]
    torch = "(a.float() * 8 + b + c + d).bfloat16(), a.clone()"
    compile = false
    setup = { b = "peer.py:top_bits" }
"""
TOP_BITS = """
    import torch

    def top_bits(a, b, c, d):
        dtypes = (torch.float8_e4m3fn, torch.uint32, torch.int32, torch.uint8)
        assert (a.dtype, b.dtype, c.dtype, d.dtype) == dtypes
        return b.view(torch.int32) >> 28 & 15
"""


@pytest.fixture
def torch_device(any_gpu, monkeypatch):
    """Returns the simulated GPU, with torch's CUDA calls sent to it, or None for a real one."""
    torch = pytest.importorskip("torch")
    if any_gpu is None:
        return None

    def as_tensor(array, device):
        interface = array.__cuda_array_interface__
        nbytes = math.prod(interface["shape"]) * int(interface["typestr"][2:])
        memory = any_gpu._view(interface["data"][0], nbytes)
        return torch.from_numpy(memory.view(interface["typestr"]))

    def capture(operation, sets):
        return lambda: setattr(any_gpu, "_elapsed", 500.0 * len(sets))

    any_gpu.stream = 0
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    cuda = SimpleNamespace(ExternalStream=int, stream=contextlib.nullcontext)
    standing_in = SimpleNamespace(**{**vars(torch), "cuda": cuda})
    module = "kbuild.measure.bench.torch_operation"
    monkeypatch.setattr(f"{module}.import_torch", lambda: standing_in)
    monkeypatch.setattr(f"{module}.TorchOperation.capture", capture)
    return any_gpu


def with_peers(box, peers):
    box.kernel(SOURCE, f"{RECIPE}    peers = {{ {peers} }}")
    box.write("shapes.txt", "n\n400\n401\n")


def statuses(result):
    return {peer["name"]: peer["status"] for peer in result["peers"]}


def test_narrow_and_unsigned_buffers_reach_a_peer_and_its_setup(box, torch_device):
    box.kernel(BITS, BITS_RECIPE)
    box.write("peer.py", TOP_BITS)
    outcome = box.json("bench", "k.toml", "--max-time", 0)
    assert (outcome.code, statuses(outcome.only)) == (0, {"p eager": "measured"}), outcome.err


@pytest.mark.parametrize("any_gpu", ["simulated"], indirect=True)
def test_setup_runs_once_for_each_set_of_buffers(box, torch_device):
    setup = 'setup = { one = "peer.py:ones", two = "2 * one" }'
    with_peers(box, f'p = {{ torch = "x + two - one", compile = false, {setup} }}')
    code = "def ones(x):\n    print(x.data_ptr(), file=open('calls', 'a'))\n    return x * 0 + 1"
    box.write("peer.py", code)
    result = box.json("bench", "k.toml").only
    calls = (box.folder / "calls").read_text().split()
    assert len(set(calls)) == len(calls) == result["input_sets"] > 1
    assert result["peers"][0]["speedup"] == pytest.approx(0.5, rel=0.01)


def test_a_peer_that_only_returns_a_view_gets_no_time(box, torch_device):
    box.kernel(
        "__global__ void k(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }",
        """
        args = ["x: f32[1, 64]", "y: out f32[64, 1]"]
        launch = { grid = 1, block = 64 }
        reference = { y = "x.T" }
        [peers]
        view = { torch = "x.t().contiguous()", compile = false }
        copy = { torch = "x.t().clone(memory_format=torch.contiguous_format)", compile = false }
        in_place = { torch = "x.mul_(1).t()", compile = false }
        """,
        "k.cu",
    )
    outcome = box.json("bench", "k.toml", "--max-time", 0)
    wanted = {"view eager": "not_run", "copy eager": "measured", "in_place eager": "measured"}
    assert (outcome.code, statuses(outcome.only)) == (0, wanted), outcome.err
    assert "launches nothing" in outcome.only["peers"][0]["message"]


def test_a_peer_may_refuse_one_shape_of_a_sweep(box, torch_device):
    with_peers(
        box,
        'timed = { torch = "x.view(2, -1) + 1" }, unused = { torch = "x - 1" },'
        ' early = { torch = "y + 1", compile = false, setup = { y = "x.view(2, -1)" } }',
    )
    chosen = ("--peer", "timed eager", "--peer", "early")
    outcome = box.json("bench", "k.toml", *FILE, *chosen)
    assert (outcome.code, outcome.statuses) == (0, ["measured"] * 2), outcome.err
    assert [statuses(result) for result in outcome.results] == [
        {"timed eager": status, "early eager": status} for status in ("measured", "not_run")
    ]
    (unrated,) = outcome.json["sweeps"][0]["unrated"]
    assert unrated["case"] == {"n": 401} and "invalid for input of size 401" in unrated["message"]
    assert box.run("bench", "k.toml", *FILE, *chosen, "--peers").code == 3


@pytest.mark.parametrize("any_gpu", ["simulated"], indirect=True)
@pytest.mark.parametrize(
    ("peers", "said"),
    [
        ('torch = "x + 1", compile = false', "belongs inside one peer's table"),
        ('p = { recipe = "saxpy", compile = false }', "only a torch peer has `compile`"),
        ('p = { torch = "x + 1", compile = "no" }', "true or false"),
        ('p = { torch = "x + 1", setup = { "a b" = "x" } }', "`a b` is not a name"),
        ('p = { torch = "w", setup = { w = "x +" } }', "bad Python"),
        ('p = { torch = "w", setup = { w = "y + 1" } }', "the setup of `w` failed: NameError"),
        ('p = { torch = "w", setup = { w = "gone.py:f" } }', "there is no file gone.py"),
        ('p = { torch = "torch.ad(x, 1)" }', "the torch peer failed: AttributeError"),
    ],
)
def test_a_mistake_in_a_peer_is_an_error_at_its_line(box, torch_device, peers, said):
    with_peers(box, peers)
    outcome = box.run("bench", "k.toml", *FILE, "--sweep", 1, "--peer", "eager")
    assert (outcome.code, "k.toml:8:" in outcome.err) == (2, True), outcome.err
    assert said in outcome.err

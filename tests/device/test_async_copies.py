"""mbarriers, bulk copies and tensor maps: right kernels on either device, and what the CPU finds."""

import shutil
import textwrap

import pytest
from conftest import ROOT

HEAD = """\
#include <kbuild/hopper.cuh>
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
__global__ void k(const float* x, float* y) {
  __shared__ __align__(128) float s[64]; __shared__ unsigned long long word;
  const int t = threadIdx.x, b = blockIdx.x, i = b * 64 + t;
  const kb::Barrier bar{word}; const unsigned to = kb::shared_address(s), at = bar.address();
"""
INIT = "if (t == 0) bar.init(COUNT), kb::publish_barriers(); __syncthreads(); kb::cluster_arrive(); kb::cluster_wait();\n"
LOAD = 'PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];", "r"(to), "l"(x + b * 64), "r"(at))'
STORE = 'PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256; cp.async.bulk.commit_group;", "l"(y + b * 64), "r"(to))'
REDUCE = 'PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256; cp.async.bulk.commit_group;", "l"(y + to_block * 64), "r"(to))'
COPY = 'PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(to + 4 * t), "l"(x + i));'
REVERSED = "x.reshape(4, 64)[:, ::-1].ravel()"
SWAPPED = "x.reshape(2, 2, 64)[:, ::-1].ravel()"


def verify(box, device, body, reference="x", count=1, role="out"):
    """Two clusters of two blocks of 64 threads compute y from x."""
    box.kernel(
        HEAD + INIT.replace("COUNT", str(count)) + textwrap.dedent(body).strip("\n") + "\n}\n",
        f"""
        arch = "sm_90"
        args = ["x: f32[256]", "y: {role} f32[256]"]
        launch = {{ grid = 4, block = 64, cluster = 2 }}
        reference = {{ y = "{reference}" }}
        """,
    )
    return box.json("verify", "k.toml", "--device", device, "--timeout", 5)


BULK_LOAD = f"""
    if (t == 0) {{ bar.arrive_expecting(256); {LOAD}; }}
    bar.wait(0);
    y[i] = s[63 - t];
"""
BULK_STORE = f"""
    s[63 - t] = x[i];
    kb::publish_shared(); __syncthreads();
    if (t == 0) {{ {STORE}; kb::wait_for_sources<0>(); }}
    __syncthreads(); s[t] = 0;
"""
ARRIVALS = """
    s[t] = x[i];
    __syncwarp(); if (t % 32 == 0) bar.arrive_in_block(b % 2);
    bar.wait(0);
    y[i] = s[63 - t];
"""
RIGHT = {
    "bulk load": (BULK_LOAD, REVERSED, 1),
    "bulk store": (BULK_STORE, REVERSED, 1),
    "an arrival for each warp": (ARRIVALS, REVERSED, 2),
    "bytes before their announcement": (
        f"if (t == 0) {{ {LOAD}; bar.arrive_expecting(256); }} bar.wait(0); y[i] = s[t];", "x", 1),
    "a state and test_wait": ("""
        s[t] = x[i]; unsigned long long state; int ended = 0;
        asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(state) : "r"(at) : "memory");
        while (!ended) asm volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.s32 %0, 1, 0, p; }" : "=r"(ended) : "r"(at), "l"(state) : "memory");
        y[i] = s[63 - t]; __syncthreads();
        if (t == 0) PTX("mbarrier.inval.shared.b64 [%0];", "r"(at));
        """, REVERSED, 64),
    "dropping out": ("""
        s[t] = x[i];
        if (t >= 32) { PTX("mbarrier.arrive_drop.shared.b64 _, [%0];", "r"(at)); return; }
        for (int phase = 0; phase < 2; ++phase) {
          bar.arrive_in_block(b % 2); bar.wait(phase); y[i + 32 * phase] = s[63 - t - 32 * phase]; __syncwarp();
        }
        """, REVERSED, 64),
    "cp.async that arrives": (
        COPY + 'PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(at)); bar.wait(0); y[i] = s[63 - t];', REVERSED, 64),
    "cp.async that holds a phase up": (
        COPY + 'PTX("cp.async.mbarrier.arrive.shared.b64 [%0];", "r"(at)); bar.arrive_in_block(b % 2); bar.wait(0); y[i] = s[63 - t];', REVERSED, 64),
    "st.async": ("""
        if (t == 0) bar.arrive_expecting(256);
        if (t % 2 == 0) kb::send(b % 2 ^ 1, (float2*)(s + t), {x[i], x[i + 1]}, bar);
        bar.wait(0); y[i] = s[t];
        """, SWAPPED, 1),
    "multicast": ("""
        if (t == 0) bar.arrive_expecting(256);
        if (t == 0 && b % 2) PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 256, [%2], %3;", "r"(to), "l"(x + b * 64), "r"(at), "h"((short)3));
        bar.wait(0); y[i] = s[t];
        """, "np.repeat(x.reshape(2, 2, 64)[:, 1:], 2, 1).ravel()", 1),
    "shared to shared": ("""
        __shared__ __align__(16) float own[64]; own[t] = x[i]; kb::publish_shared(); __syncthreads();
        if (t == 0) bar.arrive_expecting(256);
        if (t == 0) PTX("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];", "r"(kb::in_block(b % 2 ^ 1, s)), "r"(kb::shared_address(own)), "r"(kb::in_block(b % 2 ^ 1, &word)));
        bar.wait(0); y[i] = s[t]; kb::cluster_arrive(); kb::cluster_wait();
        """, SWAPPED, 1),
    "reductions from every block": (f"""
        s[t] = x[i]; kb::publish_shared(); __syncthreads();
        if (t == 0) {{ for (int to_block = 0; to_block < 4; ++to_block) {REDUCE}; kb::wait_for_sources<0>(); }}
        """, "np.tile(x.reshape(4, 64).sum(0), 4)", 1, "out zero"),
    "a reduction that is read back": (f"""
        s[t] = x[i]; y[i] = x[i]; PTX("fence.proxy.async;"); __syncthreads();
        if (t == 0) {{ const int to_block = b; {REDUCE}; PTX("cp.async.bulk.wait_group 0;"); }}
        __syncthreads(); y[i] *= 2;
        """, "4 * x", 1),
    "reductions into one block": ("""
        __shared__ __align__(16) int own[64]; own[t] = t; s[t] = 0; kb::publish_shared(); PTX("barrier.cluster.arrive; barrier.cluster.wait;");
        if (t == 0) bar.arrive_expecting(512);
        if (t < 2) PTX("cp.reduce.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes.add.s32 [%0], [%1], 256, [%2];", "r"(kb::in_block(t, s)), "r"(kb::shared_address(own)), "r"(kb::in_block(t, &word)));
        bar.wait(0); y[i] = __float_as_int(s[t]); PTX("barrier.cluster.arrive; barrier.cluster.wait;");
        """, "np.arange(256) % 64 * 2", 1),
    "a store that is read back": (f"""
        s[t] = x[i]; kb::publish_shared(); __syncthreads();
        if (t == 0) {{ {STORE}; PTX("cp.async.bulk.wait_group 0;"); }}
        __syncthreads(); y[i] *= 2;
        """, "2 * x", 1),
}  # fmt: skip


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernels_pass(box, device, name):
    outcome = verify(box, device, *RIGHT[name])
    assert outcome.statuses == ["pass"], outcome.out


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "said"),
    [
        ("bulk load", "bar.wait(0);", "__syncthreads();", 3, "in a race with a bulk copy that writes it"),
        ("bulk load", "wait(0)", "wait(1)", 3, "which nothing has written"),
        ("bulk load", "expecting(256)", "expecting(512)", None, "never ends: it has had 1 of 1 arrival(s), and 256 bytes fewer than were announced"),
        ("bulk load", "expecting(256)", "expecting(240)", None, "16 bytes more than were announced"),
        ("bulk load", "bar.arrive_expecting(256);", "", None, "it has had 0 of 1 arrival(s)"),
        ("bulk load", "x + b * 64", "x + b * 64 + 4", 1, "past the end of `x`"),
        ("bulk load", "x + b * 64", "x + 1", 1, "must be a multiple of 16"),
        ("bulk load", '"r"(at)', '"r"(to)', 1, "an mbarrier that nothing has initialised"),
        ("bulk store", "kb::publish_shared();", "", 3, "with no fence.proxy.async since it was written"),
        ("bulk store", "kb::wait_for_sources<0>(); }\n    __syncthreads(); s[t] = 0;", "}", None, "may still be reading"),
        ("bulk store", "sources<0>();", "sources<1>(); }  __syncthreads(); s[t] = 1; if (t == 0) { kb::wait_for_sources<0>();", 3, "in a race with a bulk copy that reads it"),
        ("an arrival for each warp", "__syncwarp();", "", 4, "in a race with a write"),
        ("a store that is read back", "wait_group 0", "wait_group.read 0", 3, "has not been waited for"),
        ("reductions from every block", "s[t] = x[i];", "s[t] = x[i] + (i == 200 ? y[0] : 0);", None, "element 0 of `y`"),
        ("a reduction that is read back", "wait_group 0", "wait_group.read 0", 3, "has not been waited for"),
        ("reductions into one block", "bar.wait(0);", "__syncthreads();", None, "in a race with a"),
        ("multicast", "bar.wait(0); y[i] = s[t];", "y[i] = 0;", None, "of its cluster"),
    ],
)  # fmt: skip
def test_faults_are_found(box, name, old, new, line, said):
    body, *rest = RIGHT[name]
    assert old in body
    outcome = verify(box, "cpu", body.replace(old, new), *rest)
    assert outcome.statuses == ["fail"]
    assert said in outcome.only["message"]
    assert not line or f"k.cu.j2:{HEAD.count(chr(10)) + 1 + line}:" in outcome.only["message"]


MAPPED = """
    #include <kbuild/hopper.cuh>
    {% set corner = [AT4, AT3, AT2, AT1, AT0][:AXES] %}
    __global__ void k(const __grid_constant__ kb::TensorMap from, const __grid_constant__ kb::TensorMap to, {{ T }}* raw) {
      __shared__ __align__(1024) {{ T }} tile[{{ COUNT }}]; __shared__ unsigned long long word;
      const kb::Barrier bar{word};
      bar.init(1); kb::publish_barriers(); kb::publish_shared(); bar.arrive_expecting(sizeof tile);
      {{ ptx("cp.async.bulk.tensor.%dd.shared::cluster.global.mbarrier::complete_tx::bytes" % AXES,
             reg.at(reg.shared_address("tile")), reg.at("&from", corner), reg.at(reg.shared_address("&word"))) }}
      bar.wait(0);
      for (int i = 0; i < {{ COUNT }}; ++i) raw[i] = tile[i];
      {{ ptx("cp.async.bulk.tensor.%dd.global.shared::cta.bulk_group" % AXES,
             reg.at("&to", corner | map("abs") | list), reg.at(reg.shared_address("tile"))) }}
      {{ ptx("cp.async.bulk.commit_group") }}
      kb::wait_for_sources<0>();
    }
"""
BOX_REFERENCE = """
    import numpy as np

    def box(x):
        padded = np.pad(x, 256 if x.ndim < 3 else 8)
        start = np.array(CORNER) + (padded.shape[0] - x.shape[0]) // 2
        return padded[tuple(slice(at, at + size) for at, size in zip(start, BOX))]

    def raw(x, COUNT, ITEM):
        byte = np.arange(COUNT) * ITEM
        return box(x).ravel()[(byte ^ (byte >> 3 & max(SWIZZLE - 16, 0))) // ITEM]

    def y(x):
        whole = np.zeros(np.add(x.shape, BOX) + np.abs(CORNER), x.dtype)
        whole[tuple(slice(abs(at), abs(at) + size) for at, size in zip(CORNER, BOX))] = box(x)
        return whole[tuple(map(slice, x.shape))]
"""


def write_mapped(box, dtype="f32", shape=(20, 24), side=(8, 16), corner=(1, 4), swizzle=0):
    lets = "\n".join(f"AT{5 - len(corner) + i} = {at}" for i, at in enumerate(corner))
    lets += "".join(f"\nAT{i} = 0" for i in range(5 - len(corner)))
    box.write(
        "box.py",
        f"BOX, CORNER, SWIZZLE = {side}, {corner}, {swizzle}\n" + textwrap.dedent(BOX_REFERENCE),
    )
    box.kernel(
        MAPPED,
        f"""
arch = "sm_90"
args = ["x: T{list(shape)}", "raw: out T[COUNT]", "y: out zero T{list(shape)}"]
variants = {{ T = ["{dtype}"] }}
launch = {{ call = "k(from_x, to_y, raw)", grid = 1, block = 1 }}
reference = {{ raw = "box.py:raw", y = "box.py:y" }}
[tensor_maps]
from_x = {{ buffer = "x", box = {list(side)}, swizzle = {swizzle} }}
to_y = {{ buffer = "y", box = {list(side)}, swizzle = {swizzle} }}
[let]
AXES = {len(shape)}
ITEM = "sizeof(T)"
COUNT = "{" * ".join(map(str, side))}"
{lets}
""",
    )


@pytest.mark.parametrize(
    "view",
    [
        ("f32", (20,), (16,), (12,), 0),
        ("f32", (20, 24), (8, 16), (-3, -4), 0),
        ("f64", (20, 6), (16, 4), (9, 4), 32),
        ("i8", (20, 80), (24, 64), (2, 32), 64),
        ("bf16", (30, 72), (16, 64), (19, 16), 128),
        ("i32", (3, 5, 12), (2, 4, 8), (2, -1, 8), 32),
        ("f16", (2, 3, 2, 3, 8), (2, 2, 1, 4, 8), (1, 0, 1, 1, 0), 0),
    ],
    ids=lambda view: f"{view[0]} {len(view[1])}d",
)
def test_boxes_are_clipped_filled_and_swizzled(box, device, view):
    write_mapped(box, *view)
    outcome = box.json("verify", "k.toml", "--device", device)
    assert outcome.statuses == ["pass"], outcome.out


@pytest.mark.parametrize(
    ("file", "old", "new", "code", "said"),
    [
        ("k.toml", "[20, 24]", "[20, 23]", 2, "`from_x` cannot map `x`: a row has 23 x 4 = 92 bytes, which is not a multiple of 16"),
        ("k.toml", "[20, 24]", "[0, 24]", 2, "its shape is [0, 24], and TMA takes sizes from 1 to 2**32"),
        ("k.toml", "[tensor_maps]", 'cases = [{ x = "@1" }]\n[tensor_maps]', 2, "`x.alignment` is 4, and TMA needs 16"),
        ("k.toml", "box = [8, 16]", "box = [8, 6]", 2, "a row of the box has 6 x 4 = 24 bytes, which is not a multiple of 16"),
        ("k.toml", "box = [8, 16]", "box = [257, 16]", 2, "a box's side is 1 to 256, not 257"),
        ("k.toml", "box = [8, 16]", "box = [16]", 2, "`from_x` has 2 axes, and its box has 1"),
        ("k.toml", "swizzle = 0", "swizzle = 128", 2, "64 bytes, and its swizzle spans 128"),
        ("k.toml", "swizzle = 0", "swizzle = 16", 2, "`swizzle` is 0, 32, 64 or 128 bytes, not 16"),
        ("k.toml", "swizzle = 0", "shape = [21, 24]", 2, "`from_x` views 504 elements, and `x` has 480"),
        ("k.toml", 'buffer = "x"', 'buffer = "xs"', 2, "`xs` is not a buffer in `args` or `scratch`"),
        ("k.toml", "k(from_x, to_y, raw)", "k(from_x, to_y, to_y)", 2, "`to_y` is a tensor map, but parameter 3"),
        ("k.toml", "k(from_x,", "k(x,", 2, "`x` is f32[20, 24], but parameter 1"),
        ("k.toml", "grid = 1", 'grid = "to_y"', 2, "`to_y` is a tensor map, and a number is needed here"),
        ("k.toml", "swizzle = 0", "when = false", 1, "uses a tensor map that is not set"),
        ("k.toml", "AT4 = 4", "AT4 = 1", 1, "starts a box at column 1"),
        ("k.cu.j2", "const __grid_constant__ kb::TensorMap from", "kb::TensorMap from", 1, "declare it `const __grid_constant__`"),
    ],
)  # fmt: skip
def test_what_tma_cannot_take_is_refused(box, file, old, new, code, said):
    write_mapped(box)
    box.edit(file, old, new)
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == code
    assert said in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("header", "old", "new", "said"),
    [
        ("pipeline", "    empty(stage()).wait(state_.parity ^ 1);\n", "", ""),
        ("gemm_wgmma", "if (step > 0) pipeline.release(previous_stage);", "pipeline.release(pipeline.stage());", ""),
        ("gemm_wgmma", "      wgmma_wait<1>();\n", "", "in a race with a wgmma that reads it"),
        ("gemm_wgmma", "      pipeline.wait_until_full();\n", "", "which nothing has written"),
        ("epilogue", "if (elect_one()) tma_store_wait_read<stages - 1>();", "", "in a race with a bulk copy that reads it"),
        ("pipeline", "i < stages; ++i)", "i < 0; ++i)", "of its cluster"),
    ],
    ids=["no wait for room", "wrong stage", "early release", "no wait for data", "staging", "early exit"],
)  # fmt: skip
def test_a_broken_pipeline_fails(box, header, old, new, said):
    shutil.copytree(ROOT / "templates", ".", dirs_exist_ok=True)
    box.write("k.toml", 'extends = "gemm_bf16.toml"')
    box.edit(f"kbuild/{header}.cuh", old, new)
    settings = "EPILOGUE=none m=3 n=256 k=448 HEIGHT=128 WIDTH=256 CLUSTER_M=2 STAGES=4 SPLITS=1"
    options = [f"--set={each}" for each in f"{settings} a=auto bias=auto c=auto".split()]
    outcome = box.json("verify", "k.toml", "--device", "cpu", *options)
    assert set(outcome.statuses) == {"fail"}
    assert said in outcome.results[0]["message"]

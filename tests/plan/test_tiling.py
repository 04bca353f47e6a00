"""[tiling]: what it derives, what it refuses, and that its tiles cover every element once."""

import re

import pytest
from conftest import ROOT

COPY = """
    __global__ void k(const float* x, float* y, int m, int n) {
      const auto origin = {{ tiling }}::origin(m, n);
      {{ tiling.held }} held;
      held.load(kb::window(x, m, n, origin[0], origin[1]));
      {{ tiling.held }} before;
      before.load(kb::window(y, m, n, origin[0], origin[1]));
      for (int i = 0; i < held.size; ++i) held[i] += before[i] + 1000 * held.row(i) + held.col(i);
      held.store(kb::window(y, m, n, origin[0], origin[1]));
    }
"""
RECIPE = """
    args = ["x: f32[m, n]", "y: inout f32[m, n]", "m: i32", "n: i32"]
    reference = { y = "x + y + 1000 * (np.arange(m)[:, None] % BM) + np.arange(n) % BN" }
    cases = [{ m = 70, n = [131, 132], x = ["auto", "@1"] }]
    let = { BM = "tiling.m.block", BN = "tiling.n.block" }

    [tiling.axes]
    m = { block = 32, warp = 16, thread = 4 }
    n = { block = 64, warp = 32, thread = 4, vector = 4 }

    [tiling.registers]
    held = "f32[m, n]"

    [tiling.shared]
    staged = { tile = "f32[m, n]", stages = 2 }
"""


def write(box, m="", n=""):
    box.kernel(COPY, RECIPE)
    if m:
        box.edit("k.toml", "block = 32, warp = 16, thread = 4", m)
        box.edit("k.toml", "block = 64, warp = 32, thread = 4, vector = 4", n)
        box.edit("k.toml", 'staged = { tile = "f32[m, n]", stages = 2 }', "")


@pytest.mark.parametrize(
    ("m", "n", "block"),
    [
        ("", "", [128, 1, 1]),
        ('block = 6, thread = 2, layout = "blocked"', 'block = 40, thread = 8, vector = 2, layout = "blocked"', [15, 1, 1]),
        ('block = "next_pow2(m) // 16", thread = 2', 'block = "32 if n < 132 else 64", thread = 4, vector = 2', [8, 4, 1]),
    ],
    ids=["warp tiles", "blocked", "run-time blocks"],
)  # fmt: skip
def test_tiles_cover_each_element_once(box, device, m, n, block):
    write(box, m, n)
    assert box.json("plan", "k.toml").only["launches"][0]["block"] == block
    outcome = box.json("verify", "k.toml", "--device", device)
    assert set(outcome.statuses) == {"pass"}, outcome.out
    if not m:  # each axis is tried around its own tiles
        assert {15, 17, 31, 33} <= {result["case"]["m"] for result in outcome.results}


def test_plan_shows_the_launch_and_each_footprint(box):
    write(box)
    (launch,) = box.json("plan", "k.toml").only["launches"]
    assert (launch["grid"], launch["smem"]) == ([9, 1, 1], 16384)
    assert """\
  tiles
            in         for each thread            for each block
    held    registers  f32[4, 4], 16 register(s)  f32[32, 64], 8 KiB
    staged  shared     128 B                      2 x f32[32, 64], 16 KiB
""" in box.run("plan", "k.toml").out  # fmt: skip


@pytest.mark.own_cache
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("warp = 16, thread = 4", "warp = 16, thread = 3", "along `m`, the warp tile of 16 is not a multiple of the thread tile of 3: 16 = 5 x 3 + 1"),
        ("block = 32,", "block = 40,", "along `m`, the block tile of 40 is not a multiple of the warp tile of 16: 40 = 2 x 16 + 8"),
        ("vector = 4", "vector = 8", "the thread tile of 4 is not a multiple of the vector of 8"),
        ("thread = 4, vector = 4", "thread = 8, vector = 8", "a vector of `held` has 8 elements, 32 bytes; the most is 16"),
        ("warp = 16, thread = 4", "warp = 16, thread = 2", "a warp has 32 lanes, and its tile takes (16 / 2) x (32 / 4) = 64"),
        ("block = 32,", "block = 512,", "the block tile takes (512 / 4) x (64 / 4) = 2048 threads, over the limit of 1024"),
        ("block = 32, warp = 16, thread = 4", "block = 256, warp = 256, thread = 64", "a thread's tiles take 256 (`held`) registers"),
        ("block = 32, warp = 16, thread = 4", "block = 1024, warp = 64, thread = 16", "1024 threads x 64 = 65536 registers"),
        ("stages = 2", "stages = 29", "the shared tiles take 29 x 8192 (`staged`) = 237568 bytes once aligned, over sm_90's limit of 232448"),
        ("stages = 2", "stages = 0", "`stages` must be at least 1, and is 0"),
        ("stages = 2", "swizzle = 48", "`swizzle` is 0, 32, 64 or 128 bytes, not 48"),
        ("stages = 2", "swizzle = 128, pad = 4", "`staged` can have padding or a swizzle, and has both"),
        ('tile = "f32[m, n]", stages = 2', 'tile = "f16[m, 24]", swizzle = 32', "a row of `staged` has 24 x 2 = 48 bytes, not a multiple of its swizzle of 32"),
        ('tile = "f32[m, n]", stages = 2', 'tile = "f32[4, n]", swizzle = 32', "a swizzle repeats every 8 rows, and `staged` has 4"),
        ("warp = 16, thread = 4", "warp = 16, thread = 0", "`thread` must be at least 1, and is 0 along `m`"),
        ("warp = 16, thread = 4", 'warp = 16, thread = "n"', "`thread` cannot depend on the run-time value `n`"),
        ("warp = 16, thread = 4", 'warp = 16, thread = "8 / 2"', "`thread` must be an integer"),
        ("warp = 16, thread = 4", "thread = 4", "the axis `m` has no warp tile"),
        ("vector = 4", 'layout = "stride"', "did you mean `strided`?"),
        ("vector = 4", "vectors = 4", "did you mean `vector`?"),
        ("vector = 4", "loop = true", "every thread walks the whole of a loop axis, so `warp` has no use"),
        ("n = { block", "cols = { block", "the axis `cols` is not a dimension"),
        ('held = "f32[m, n]"', 'held = "f32[m, 4]"', "a register tile lies along distinct spread axes, and `4` is not one"),
        ('held = "f32[m, n]"', 'held = "f322[m, n]"', "did you mean `f32`?"),
        ('held = "f32[m, n]"', 'smem = "f32[m, n]"', "`tiling.smem` is already a total that kbuild derives"),
        ("block = 32,", 'block = "BM",', "depends on itself"),
        ("stages = 2 }", "stages = 2 }\nflops = 1", "move `flops` above the first [table] header"),
    ],
)  # fmt: skip
def test_a_tiling_that_cannot_work_is_refused_before_compiling(box, old, new, said):
    write(box)
    box.edit("k.toml", old, new)
    outcome = box.run("compile", "k.toml")
    assert (outcome.code, box.entries()) == (2, [])
    assert re.match(r"k\.toml:\d+:\d+: error: ", outcome.err)
    assert said in outcome.err


@pytest.mark.parametrize(
    ("use", "said"),
    [
        ("tiling.m.tiles", "`tiling.m.tiles` is a run-time value"),
        ("tiling.hold", "did you mean `held`?"),
    ],
)
def test_a_template_sees_only_what_is_known(box, use, said):
    write(box)
    box.edit("k.cu.j2", "1000 *", f"{{{{ {use} }}}} *")
    outcome = box.run("render", "k.toml")
    assert outcome.code == 2
    assert "k.cu.j2:7:" in outcome.err and said in outcome.err


@pytest.mark.parametrize(
    ("staging", "how"),
    [("swizzle = 64", "4, kb::Copy::straight"), ("pad = 4", "2, kb::Copy::straight"), ("pad = 1", "1, kb::Copy::transposed")],
)  # fmt: skip
def test_staging_copies_fill_with_zeros(box, device, staging, how):
    turned = "transposed" in how
    box.kernel(
        f"""
        __global__ void k(const float* x, float* y, int m, int n) {{
          const auto origin = {{{{ tiling }}}}::origin(m, n);
          const {{{{ tiling.staged }}}} staged(1);
          kb::copy_async<{{{{ tiling.threads }}}}, {how}>(staged, kb::window(x, m, n, origin[0], origin[1]));
          kb::commit_copies(); kb::wait_for_copies<0>(); __syncthreads();
          {{{{ tiling.held }}}} held;
          for (int i = 0; i < held.size; ++i) held[i] = staged({"held.col(i), held.row(i)" if turned else "held.row(i), held.col(i)"});
          held.store(kb::window(y, m + 1, n, origin[0], origin[1]));
        }}
        """,
        RECIPE.replace("stages = 2", f"stages = 2, {staging}")
        .replace('tile = "f32[m, n]"', 'tile = "f32[n, m]"' if turned else 'tile = "f32[m, n]"')
        .replace("inout f32[m, n]", "out f32[m + 1, n]")
        .replace('[131, 132], x = ["auto", "@1"]', "132"),
    )
    box.edit("k.toml", "x + y + 1000 * (np.arange(m)[:, None] % BM) + np.arange(n) % BN", "np.pad(x, [(0, 1), (0, 0)])")  # fmt: skip
    assert box.json("verify", "k.toml", "--device", device, "--no-edges").statuses == ["pass"]


def test_staged_add_holds_four_values_in_registers(box):
    plan = box.json("plan", "staged_add", "--set", "n=128", "--set", "BLOCK=128", "--set", "CHUNK=64", "--set", "VECTOR=1").only  # fmt: skip
    assert [(step["grid"], step["block"]) for step in plan["launches"]] == [([1, 1, 1], [32, 1, 1])]
    assert [(tile["thread_shape"], tile["shape"]) for tile in plan["tiles"]] == [([4], [128]), (None, [64])]  # fmt: skip
    assert "for (int first = 0; first < N::block(); first += chunk)" in box.run("render", "staged_add").out  # fmt: skip

    # Even with the loop over chunks left rolled, and the tile's size asserted.
    box.write("staged_add.toml", (ROOT / "recipes/staged_add.toml").read_text())
    box.write("staged_add.cu.j2", (ROOT / "templates/staged_add.cu.j2").read_text())
    box.edit("staged_add.cu.j2", "  held.load", "  static_assert(sizeof held == 16);\n  held.load")
    for unroll in ('"BLOCK // CHUNK"', "1"):
        box.edit("staged_add.toml", 'unroll = "BLOCK // CHUNK"', f"unroll = {unroll}")
        (kernel,) = box.json("inspect", "staged_add.toml").only["kernels"]
        assert (kernel["stack_bytes"], kernel["local_loads"], kernel["local_stores"]) == (0, {}, {})
    counts = box.json("bench", "staged_add.toml", "--device", "cpu", "--set", "n=128", "--set", "BLOCK=128", "--set", "CHUNK=64", "--set", "VECTOR=1").only["counts"]  # fmt: skip
    assert counts["global_bytes"] == 2 * 128 * 4


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("staged_add", "BLOCK=1024 ITEMS=8 CHUNK=512 VECTOR=4 LAYOUT=blocked"),
        ("staged_add", "BLOCK=96 ITEMS=3 CHUNK=24 VECTOR=1 LAYOUT=strided"),
        ("sgemm", "BM=128 BN=128 BK=16 TM=8 TN=8 STAGES=3"),
        ("gemm_bf16", "EPILOGUE=bias WIDTH=256 SPLITS=2 STAGES=3 GROUP=1 m=300 n=520 k=136"),
        ("softmax", "T=bf16 ITEMS=16 THREADS=512"),
        ("transpose", "T=f32 DOWN=8 ACROSS=32 rows=60 rows=61 cols=248"),
    ],
)
def test_shipped_recipes_take_other_tilings(box, device, recipe, settings):
    options = [f"--set={each}" for each in settings.split()]
    outcome = box.json("verify", recipe, "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out


def test_shipped_kernels_move_whole_vectors_and_read_once(box):
    for recipe in ("softmax", "transpose"):
        shape = ["--set", "T=f32", "--set", "rows=64", "--set", f"cols={2**15 if recipe == 'softmax' else 256}"]  # fmt: skip
        result = box.json("bench", recipe, "--device", "cpu", "--no-lock", *shape).only
        counts, size = result["counts"], 4 * result["case"]["rows"] * result["case"]["cols"]
        assert (counts["global_bytes"], counts["global_requests"]) == (2 * size, 2 * size // 512)
        assert (counts["sectors"], counts["bank_conflicts"]) == (counts["ideal_sectors"], 0)


def test_a_formula_is_the_recipes_own(box, device):
    box.kernel(
        '__global__ void k(const float* x, float* y) { y[threadIdx.x] = {{ act(v="x[threadIdx.x]", w=2) }}; }',
        """
        args = ["x: f32[32]", "y: out f32[32]"]
        variants = { LEAKY = [true, false] }
        formulas = { act = "max(v, v / 8 if LEAKY else 0) * w" }
        launch = { grid = 1, block = 32 }
        reference = { y = "2 * np.maximum(x, x / 8 * LEAKY)" }
        """,
    )
    assert box.json("verify", "k.toml", "--device", device).statuses == ["pass", "pass"]
    box.edit("k.cu.j2", ", w=2", "")
    assert "k.cu.j2:1:1: error: the formula `act` needs `w`" in box.run("render", "k.toml").err


def test_a_tile_of_fp8_has_its_size_and_its_header(box, device):
    box.kernel(
        """
        __global__ void k(int n, const {{ T }}* x, {{ T }}* y) {
          const auto origin = {{ tiling }}::origin(n);
          {{ tiling.held }} held;
          held.load(kb::window(x, n, origin[0]));
          held.store(kb::window(y, n, origin[0]));
        }
        """,
        """
        args = ["n: i32", "x: T[n]", "y: out T[n]"]
        variants = { T = ["f8e4m3"] }
        reference = { y = "x" }
        cases = [{ n = 700 }]
        tiling.axes.n = { block = 512, thread = 16, vector = 16 }
        tiling.registers.held = "T[n]"
        """,
    )
    (tile,) = box.json("plan", "k.toml").only["tiles"]
    assert (tile["dtype"], tile["thread_bytes"], tile["block_bytes"]) == ("f8e4m3", 16, 512)
    assert box.json("verify", "k.toml", "--no-edges", "--device", device).statuses == ["pass"]

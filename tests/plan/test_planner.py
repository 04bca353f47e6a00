"""The planner on values: a recipe's text, a described kernel and a case. Nothing is compiled."""

import struct
from dataclasses import replace

import pytest

from kbuild.base.errors import KbuildError
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.artifact import Artifact, CompiledKernel, Parameter
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan, make_work
from kbuild.plan.planner.recipe_planner import recipe_planner
from kbuild.plan.planner.steps import Check
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Data, Project, Word
from kbuild.runtime.work import Patch

POINTER, INT = Parameter(True, "f32", 8, 4), Parameter(False, "i32", 4, 1, "int n")
KERNEL = CompiledKernel("k", "k", (POINTER, INT), 32, 0, 0, 0, 0, ())


@pytest.fixture
def config(tmp_path):
    def make(launch, more="", arch=90, args='"x: f32[n]"', call="k(x, n)"):
        text = f'source = "k.cu"\nargs = [{args}]\nlaunch = {{ call = "{call}", {launch} }}\n{more}'
        (tmp_path / "k.toml").write_text(text)
        return configure(load_recipe(tmp_path / "k.toml", Project(), SCHEDULES), {}, Arch(arch))

    return make


def work(config, case, **kernel):
    artifact = Artifact(b"", b"", b"cubin", "", (replace(KERNEL, **kernel),), (), "")
    return make_work(make_plan(config, case, CARDS["H100"]), artifact)


def refusal(config, case, **kernel):
    with pytest.raises(KbuildError) as raised:
        work(config, case, **kernel)
    return raised.value


def test_a_case_becomes_launches_with_their_bytes_and_patches(config):
    made = config('grid = ["cdiv(n, 256)", 2], block = 256, smem = "4 * n", carveout = "64KB"')
    (launch,) = work(made, {"n": 1000}).launches
    assert (launch.grid, launch.block, launch.smem, launch.carveout) == ((4, 2, 1), (256, 1, 1), 4000, 15)  # fmt: skip
    assert launch.arguments == (b"", struct.pack("<i", 1000))
    assert [parameter.patches for parameter in launch.function.parameters] == [(Patch(0, "x"),), ()]


@pytest.mark.parametrize(
    ("launch", "kernel", "said"),
    [
        ("grid = [1, 70000], block = 1", {}, "grid.y is 70000, over its limit of 65535"),
        ('grid = "n << 21", block = 1', {}, "grid.x is 2147483648, over its limit of 2147483647"),
        ('grid = "n / 2", block = 1', {}, "grid.x must be an integer, and is 512.0"),
        ('grid = "8 // (n - 1024)", block = 1', {}, "division by zero"),
        ("grid = 1, block = [64, 32]", {}, "the block has 2048 threads, over the limit of 1024"),
        ("grid = 1, block = 0", {}, "block.x must be at least 1, and is 0"),
        ("grid = 1, block = 1, cluster = 0", {}, "cluster.x must be at least 1, and is 0"),
        ('grid = 1, block = 1, smem = "228 * n"', {}, "smem is 233472 bytes, over H100's limit of 232448 for a block"),
        ("grid = 3, block = 1, cluster = 2", {}, "the grid (3, 1, 1) is not a multiple of the cluster (2, 1, 1)"),
        ("grid = 16, block = 1, cluster = 16", {}, "the cluster has 16 blocks, over H100's limit of 8"),
        ("grid = 1, block = 1, carveout = 101", {}, "carveout is a percentage, and is 101"),
        ('grid = 1, block = 1, carveout = "229KB"', {}, "the carveout is 229KB, over H100's 228 KB for an SM"),
        ("grid = 1, block = 1, overlap = true, cooperative = true", {}, "cannot overlap another"),
        ("grid = 1, block = 512", {"max_threads": 256}, "over the __launch_bounds__(256) of `k`"),
        ('grid = 1, block = "n"', {"registers": 72}, "1024 threads of 72 registers take 73728, over the 65536"),
        ('grid = 1, block = 1, smem = "227 * n"', {"shared_bytes": 128}, "128 bytes of static shared memory and 232448 of dynamic"),
        ("grid = 4, block = 1, cluster = 4", {"cluster": (2, 1, 1)}, "has __cluster_dims__(2, 1, 1), and the launch asks for (4, 1, 1)"),
        ("grid = 3, block = 1", {"cluster": (2, 1, 1)}, "is not a multiple of the __cluster_dims__(2, 1, 1)"),
        ('grid = 265, block = "n", cooperative = true', {}, "this has 265 blocks, and H100 holds 2 x 132 = 264"),
    ],
)  # fmt: skip
def test_a_launch_that_cannot_be_made_is_refused_at_its_line(config, launch, kernel, said):
    error = refusal(config(launch), {"n": 1024}, **kernel)
    assert said in error.message and error.where.line == 3


def test_a_launch_that_is_off_or_empty_is_not_checked(config):
    for launch in ('grid = "n", block = "1 // n"', 'grid = "1 // n", block = 1, when = "n > 0"'):
        assert work(config(launch), {"n": 0}).launches == []
        assert len(work(config(launch), {"n": 1}).launches) == 1


def test_an_older_architecture_lacks_clusters_only_for_the_cases_that_use_them(config):
    made = config('grid = 2, block = 1, cluster = "n"', arch=80)
    assert make_plan(made, {"n": 1}, CARDS["A100"]).launches[0].cluster == (1, 1, 1)
    assert refusal(made, {"n": 2}).message == "sm_80 has no clusters"


def test_the_left_side_of_a_requirement_protects_a_let_on_its_right(config):
    more = 'require = ["n > 0 and per < 9"]\nlet = { per = "64 // n" }'
    made = config("grid = 1, block = 1", more)
    assert refusal(made, {"n": 0}).message == "`n > 0 and per < 9` does not hold for n=0"
    assert refusal(made, {"n": 2}).message == "`n > 0 and per < 9` does not hold for n=2 per=32"


def test_the_first_link_of_a_chain_protects_a_let_in_the_next(config):
    made = config("grid = 1, block = 1", 'require = ["0 < n <= per"]\nlet = { per = "64 // n" }')
    assert refusal(made, {"n": 0}).message == "`0 < n <= per` does not hold for n=0"


def test_a_carveout_may_be_a_size_that_depends_on_the_case(config):
    made = config('grid = 1, block = 1, carveout = "size"', """let = { size = "'64KB' if n > 8 else n" }""")  # fmt: skip
    assert [work(made, {"n": n}).launches[0].carveout for n in (9, 8)] == [15, 8]


def test_an_argument_must_fit_its_parameter(config):
    made = config("grid = 1, block = 1")
    error = refusal(made, {"n": 2**31})
    assert error.message == "`n` is 2147483648, which does not fit `int n` of `k`"
    case = {"n": 4, "x": Data(Word("auto", made.recipe.where), 2)}
    error = refusal(made, case, parameters=(replace(POINTER, alignment=16), INT))
    assert error.message.startswith("`x` is only aligned to 8 bytes, and `k` takes it as")


def test_a_buffer_is_refused_for_its_bytes_and_not_for_an_empty_product(config):
    made = config("grid = 1, block = 1", args='"x: f32[n, n, m]"', call="k(x, m)")
    assert "over 2**63 bytes" in refusal(made, {"n": 2**40, "m": 1}).message
    assert work(made, {"n": 2**40, "m": 0}).nbytes["x"] == 0


def test_a_budget_for_occupancy_names_what_limits_it(config):
    made = config('grid = 1, block = "n"', "budget = { occupancy = 3 }")
    assert len(work(made, {"n": 512}).launches) == 1
    error = refusal(made, {"n": 1024})
    assert error.message == "`k` has 2 block(s) for each SM, 100% occupancy, under its budget of 3 block(s)"  # fmt: skip
    assert error.hint.startswith("it is limited by registers and warps:")


def test_what_is_known_at_compile_time_leaves_no_check_for_the_call(config):
    made = config('grid = "B // 2", block = "B"', "params = { B = [64] }", args='"x: f32[4]"', call="k(x, B)")  # fmt: skip
    checks = [step for step in recipe_planner(made).writer.steps if isinstance(step, Check)]
    assert [check.refusal.message for check in checks] == ["the block has {threads} threads, over the limit of {limit}"]  # fmt: skip

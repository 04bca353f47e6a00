"""An undefined value is a fault only where it is used. Waivers, warnings and other observations."""

from pathlib import Path

import numpy as np
import pytest
from on_cpu import line_of, run_on_cpu

SOURCE = Path(__file__).with_name("undefined.cu").read_text()
RECIPE = """
compiler = "nvrtc"
args = ["x: f32[32]", "y: out f32[32]", "test: i32", "live: i32"]
scratch = ["work: f32[64]"]
launch = [
  { call = "k(x, y, work, test, live)", grid = 1, block = 32 },
  { call = "next(work, y, live)", grid = 1, block = 1, when = "test == 7" },
]
"""
UNWRITTEN = "which nothing has written"
OUTPUT = "of `y` (f32[32]), at k.cu:"
LOAD = "float load("
# The line that each test's value comes from, why it is undefined, and how it is used.
TESTS = [
    ("// select", UNWRITTEN, f"reaches element 0 {OUTPUT}{line_of(SOURCE, 'y[t] = v')}:"),
    ("// and", UNWRITTEN, OUTPUT),
    ("// address", UNWRITTEN, "is used as an address"),
    ("// branch", UNWRITTEN, "decides a branch"),
    ("// shuffle", UNWRITTEN, OUTPUT),
    ("shfl_down", "shuffles from lane 4, which does not take part", f"element 3 {OUTPUT}"),
    ("// shared", UNWRITTEN, OUTPUT),
    (LOAD, "in `k`, thread (0, 0, 0)", f"{OUTPUT}{line_of(SOURCE, 'y[0] = u')}:"),
    ("// local", "of its local memory, which nothing has written", OUTPUT),
    ("// call", UNWRITTEN, OUTPUT),
    ("// halves", UNWRITTEN, OUTPUT),
    ("// ballot", UNWRITTEN, None),
    ("// matrix", UNWRITTEN, OUTPUT),
    (LOAD, "in a race with a write by thread (0, 0, 0)", f"element 1 {OUTPUT}"),
    ("s[t] = 1;\n    v +=", "in a race with a read", f"element 3 {OUTPUT}"),
    ("// copy", UNWRITTEN, OUTPUT),
    ("// atomic", UNWRITTEN, OUTPUT),
]


def line_at(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


@pytest.mark.parametrize("test", range(len(TESTS)))
def test_an_undefined_value_is_a_fault_only_if_it_is_used(box, test):
    origin, why, use = TESTS[test]
    box.kernel(SOURCE, RECIPE, "k.cu")
    dead = run_on_cpu(box, {"test": test, "live": 0})
    assert (dead.fault, dead.observed.warnings) == (None, [])
    assert np.array_equal(dead.session.read("y"), dead.inputs["x"])

    fault = run_on_cpu(box, {"test": test, "live": 1}).fault
    assert fault.where.line == line_at(origin)
    assert why in fault.message and (use or "the value") in fault.message


@pytest.mark.parametrize(
    ("test", "finding", "text", "is_waived"),
    [
        (0, "undefined-value", "// select", True),
        (0, "undefined-value", "y[t] = v", True),
        (0, "undefined-value", "// and", False),
        (0, "race", "// select", False),
        (13, "race", LOAD, True),
        (14, "race", LOAD, True),
    ],
)
def test_a_waiver_covers_one_finding_on_one_line(box, test, finding, text, is_waived):
    waiver = f'finding = "{finding}", at = "k.cu:{line_at(text)}", reason = "a test"'
    box.kernel(SOURCE, f"{RECIPE}waive = [{{ {waiver} }}]", "k.cu")
    run = run_on_cpu(box, {"test": test, "live": 1})
    assert len(run.observed.used_waivers) == is_waived
    if is_waived:
        assert run.fault is None
    else:
        assert f'"undefined-value", at = "k.cu:{line_at("// select")}"' in run.fault.hint


SMALL = """\
// The threads from `rows` on leave before the barrier.
__global__ void k(float* y, int rows, int lines) {
  __shared__ float s[64];
  const int t = threadIdx.x;
  s[t] = t;
  if (t >= rows) return;
  __syncthreads();
  for (int i = 0; i < lines; ++i)
    if (t == 1) printf("%-3d|%5.2f|%s|%llx|%c|%*u|100%%|%n\\n", -t, 1.5, "ab", 1ull << 40, 'z', 3, 7u);
  y[t] = s[63 - t];
  if (rows == 3 && t == 2) __trap();
}
"""
SMALL_RECIPE = """
compiler = "nvrtc"
args = ["y: out f32[64]", "rows: i32", "lines: i32"]
launch = { grid = 1, block = 64 }
"""
LINE = "-1 | 1.50|ab|10000000000|z|  7|100%|%n\n"


@pytest.mark.parametrize("rows", [20, 32, 64])
def test_a_barrier_goes_on_without_exited_threads_and_warns(box, rows):
    box.kernel(SMALL, SMALL_RECIPE, "k.cu")
    run = run_on_cpu(box, {"rows": rows, "lines": 0})
    assert run.fault is None
    assert run.session.read("y")[:rows].tolist() == list(range(63, 63 - rows, -1))
    assert run.session.unwritten("y").tolist() == [i >= rows for i in range(64)]
    warned = [(each.kind, each.where.line) for each in run.observed.warnings]
    assert warned == ([("barrier", 7)] if rows < 64 else [])

    box.kernel(
        SMALL, SMALL_RECIPE + 'waive = [{finding="barrier", at="k.cu:7", reason="r"}]', "k.cu"
    )
    observed = run_on_cpu(box, {"rows": rows, "lines": 0}).observed
    assert (observed.warnings, len(observed.used_waivers)) == ([], rows < 64)


def test_printf_prints_once_and_within_bounds_even_before_a_fault(box):
    box.kernel(SMALL, SMALL_RECIPE, "k.cu")
    assert run_on_cpu(box, {"rows": 64, "lines": 2}).observed.printed == 2 * LINE
    long = run_on_cpu(box, {"rows": 64, "lines": 5000}).observed.printed
    assert len(long) < 2**16 + 100 and long.endswith("(the rest is left out)\n")

    run = run_on_cpu(box, {"rows": 3, "lines": 1})
    assert "executes `trap`" in run.fault.message and run.observed.printed == LINE


def test_coverage_shows_the_lines_and_ways_that_no_thread_took(box):
    box.kernel(SMALL, SMALL_RECIPE, "k.cu")
    observed = run_on_cpu(box, {"rows": 64, "lines": 0}).observed

    def lines_reached():
        blocks = observed.basic_blocks.items()
        return {place[-1][1] for block, ran in blocks if ran for place in block.places if place}

    def ways_of_the_return():
        return sum(ran for way, ran in observed.branch_ways.items() if way.place[-1][1] == 6)

    assert 10 in lines_reached() and 9 not in lines_reached() and ways_of_the_return() == 1
    observed.add(run_on_cpu(box, {"rows": 20, "lines": 1}).observed)
    assert 9 in lines_reached() and ways_of_the_return() == 2


def test_the_last_writer_of_an_element_is_named(box):
    box.kernel(SMALL, SMALL_RECIPE, "k.cu")
    session = run_on_cpu(box, {"rows": 40, "lines": 0}).session
    kernel, thread, where = session.last_writer("y", [37])
    assert (kernel, thread, where.line) == ("k", "thread (37, 0, 0) of block (0, 0, 0)", 10)
    assert session.last_writer("y", [40]) is None


@pytest.mark.parametrize("layout", ["", ".trans"])
def test_defined_words_of_all_ones_pass_through_ldmatrix_beside_undefined_ones(box, layout):
    box.kernel(
        f"""
        __global__ void k(int* y, int lane) {{
          __shared__ __align__(16) int s[16][4];
          const int t = threadIdx.x;
          if (t < 28) s[t / 4][t % 4] = -1;  // Rows 0 to 6 are written.
          __syncwarp();
          int first, second;
          asm volatile("ldmatrix.sync.aligned.m8n8.x2{layout}.b16 {{%0, %1}}, [%2];"
                       : "=r"(first), "=r"(second) : "l"(s[t % 16]) : "memory");
          y[t] = t == lane ? first : 0;
        }}""",
        """
        compiler = "nvrtc"
        args = ["y: out i32[32]", "lane: i32"]
        launch = { grid = 1, block = 32 }""",
        "k.cu",
    )
    with_row_7, without = (3, 28) if layout else (28, 3)
    assert run_on_cpu(box, {"lane": without}).fault is None
    assert UNWRITTEN in run_on_cpu(box, {"lane": with_row_7}).fault.message

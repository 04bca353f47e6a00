"""Offsets that wrap in 32 bits are found at shapes that no host could hold."""

import pytest
from on_cpu import line_of, program_of

from kbuild.device.offsets import check_offsets
from kbuild.device.protocol import KernelFault

SOURCE = """\
__global__ void k(const float* x, float* y, int rows, int cols, int test) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const volatile float* v = x;
  if (test == 0) y[row] = x[row * cols];
  if (test == 1) y[row] = __ldg(x + (unsigned(row) * cols | 1));
  if (test == 2) y[row] = v[size_t(row) * cols];
  if (test == 3) y[row] = v[(row * 2654435761u >> 3) % 1000003u] + v[row * 2654435761u % cols];
  if (test == 4) y[row] = v[size_t(row) * cols + int(v[0]) - 1];
  if (test == 5) while (v[0] == 0) {}
}
"""
RECIPE = """
compiler = "nvrtc"
args = ["x: f32[rows, cols]", "y: out f32[rows]", "rows: i32", "cols: i32", "test: i32"]
launch = { grid = "cdiv(rows, 128)", block = 128 }
"""


@pytest.mark.parametrize(
    ("test", "rows", "said"),
    [
        (0, 2**15 + 2, "element -2147483648 in place of element 2147483648 of `x`"),
        (0, 2**16 + 2, "element 0 in place of element 4294967296 of `x`"),
        (0, 2**15, None),
        (1, 2**16 + 2, "element 1 in place of element 4294967297 of `x`"),
        (1, 2**16, None),
        (2, 2**20, None),
        pytest.param(3, 2**16 + 2, None, id="a-hash-wraps-on-purpose"),
        pytest.param(4, 2**16 + 2, None, id="the-zeros-lead-out-of-bounds"),
        pytest.param(5, 2**16 + 2, None, id="it-waits-for-another-block"),
    ],
)
def test_an_offset_that_wraps_is_found(box, test, rows, said):
    box.kernel(SOURCE, RECIPE, "k.cu")
    program = program_of(box, {"rows": rows, "cols": 2**16, "test": test})
    if said is None:
        assert check_offsets(program, 60) is None
        return
    with pytest.raises(KernelFault, match="wraps in 32 bits") as fault:
        check_offsets(program, 60)
    assert said in fault.value.message
    assert fault.value.where.line == line_of(SOURCE, f"test == {test}")


def test_verify_warns_if_it_cannot_check_the_offsets(box):
    source = """
        __global__ void k(const float* x, float* y, int rows, int cols) {
          if (cols > 40000) y[0] = (size_t)malloc(8);
          const size_t row = blockIdx.x * blockDim.x + threadIdx.x;
          if (row < rows) y[row] = x[row * cols];
        }
    """
    recipe = RECIPE.replace(', "test: i32"', "") + (
        'reference = { y = "x[:, 0]" }\nrequire = ["cols in (2, 65536)", "cols == 2 or rows > 9999"]\n'
        "cases = [{ rows = 3, cols = 2 }]\nbench = [{ rows = 65536, cols = 65536 }]"
    )
    box.kernel(source, recipe, "k.cu")
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 0
    assert "was not checked for offsets that wrap at rows=65536 cols=65536" in outcome.err

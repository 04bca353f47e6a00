"""The shipped CUDA headers still serve templates that were written for release 0.1.0.

The record's `later` folder has the products and the transpose from the last main of that version.
"""

import shutil

import pytest
import release


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgemm", "m=70 n=132 k=20 a=auto b=auto c=auto beta=3"),
        ("sgemm", "m=3 n=5 k=20 a=auto b=auto c=auto beta=3"),
        ("gemm_bf16", "EPILOGUE=bias_relu m=9 n=16 k=24 a=auto bias=auto c=auto"),
        ("gemm_bf16", "EPILOGUE=bias_relu m=9 n=11 k=7 a=auto bias=auto c=auto"),
    ],
)
def test_a_released_gemm_template_works_without_its_header(box, device, name, settings):
    """The template's last line then includes the shipped header of that name."""
    for path in release.PROJECT.glob(f"recipes/{name}.*"):
        shutil.copy(path, ".")
    shutil.copy(release.PROJECT / f"templates/{name}.cu.j2", ".")
    assert box.run("render", f"{name}.toml").out.rstrip().endswith(f'#include "{name}.cuh"')
    options = [f"--set={each}" for each in settings.split()]
    outcome = box.json("verify", f"{name}.toml", "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgemm", "m=70 n=132 k=20 a=auto b=auto c=auto beta=3"),
        ("gemm_bf16", "EPILOGUE=bias_relu m=9 n=11 k=7 a=auto bias=auto c=auto"),
        ("transpose", "T=f32 rows=72 cols=136 x=auto y=auto"),
    ],
)
def test_a_released_template_that_includes_kbuild_s_headers_works(box, device, name, settings):
    shutil.copytree(release.RECORD / "later", ".", dirs_exist_ok=True)
    options = [f"--set={each}" for each in settings.split()]
    outcome = box.json("verify", f"{name}.toml", "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out


def test_a_released_row_operation_with_a_float2_state_works(box, device):
    shutil.copy(release.PROJECT / "recipes/softmax.toml", ".")
    shutil.copy(release.PROJECT / "templates/softmax.cu.j2", ".")
    assert "float2 merge(" in box.run("render", "softmax.toml", "--set=T=f32").out
    options = ["--set=T=f32", "--set=rows=2", "--set=cols=20001", "--set=x=auto", "--set=y=auto"]
    outcome = box.json("verify", "softmax.toml", "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out


@pytest.mark.own_cache
@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_compatibility_names_that_no_released_template_uses_compile(box, compiler):
    box.kernel(
        """
        #include <kbuild/hopper.cuh>
        #include <kbuild/reduce.cuh>

        struct Problem {
          using Op = kb::Sum<float>;
          static constexpr bool columns = false;
        };

        __global__ void k(unsigned* x) {
          __shared__ unsigned long long word;
          __shared__ float2 inbox;
          const kb::Barrier barrier{word};
          kb::send(1, &inbox, {1, 2}, barrier);
          const Problem problem;
          const kb::Schedule schedule{};
          const kb::Tile<Problem, 1> tile(problem, schedule, 0);
          x[0] = kb::in_block(1, &barrier.word) + tile.level() + tile.levels() + tile.leads();
        }
        """,
        'args = ["x: out u32[1]"]\nlaunch = { grid = 2, block = 32, cluster = 2 }',
    )
    outcome = box.json("compile", "k.toml", "--arch", "sm_90", "--compiler", compiler)
    assert (outcome.statuses, outcome.err) == (["built"], "")

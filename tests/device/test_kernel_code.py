"""A kernel is built unoptimised, until it has enough work to repay optimising it."""

import numpy as np
import pytest
from on_cpu import run_on_cpu

from kbuild.device.emulator import kernel_code

LONG = """
__global__ void k(T* y, int turns) {
  T sum = threadIdx.x;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
    for (int i = 0; i < 200; ++i) sum = sum * T(0.75) + T(i);
  }
  if (blockIdx.x == 0) y[threadIdx.x] = sum;
}
"""


@pytest.fixture
def builds(monkeypatch):
    """Lists how each library is built."""
    found, load_kernels = [], kernel_code.load_kernels

    def note(store, source):
        found.append("unoptimised" if "unoptimised.hpp" in source else "optimised")
        return load_kernels(store, source)

    monkeypatch.setattr(kernel_code, "load_kernels", note)
    monkeypatch.setattr(kernel_code, "_EXECUTIONS_TO_REPAY", 1000)
    return found


def run_long_kernel(box, dtype, blocks, turns):
    recipe = f"""
        compiler = "nvrtc"
        args = ["y: out {dtype}[32]", "turns: i32"]
        launch = {{ grid = {blocks}, block = 32 }}"""
    cpp_type = {"f32": "float", "f64": "double"}[dtype]
    box.kernel(f"using T = {cpp_type};{LONG}", recipe, "k.cu")
    run = run_on_cpu(box, {"turns": turns})
    assert run.fault is None
    return run.session


def test_a_kernel_that_has_run_for_long_is_optimised_and_gives_the_same_bits(box, builds):
    session = run_long_kernel(box, "f32", blocks=1, turns=100)
    first = session.read("y")
    assert builds == ["unoptimised"]
    session.poison(["y"], 0xFF)
    session.run(10)
    assert builds == ["unoptimised", "optimised"]
    assert np.isfinite(first).all() and session.read("y").tobytes() == first.tobytes()


@pytest.mark.parametrize(("dtype", "blocks"), [("f32", 32), ("f64", 1)])
def test_a_large_grid_and_f64_are_optimised_from_the_start(box, builds, dtype, blocks):
    run_long_kernel(box, dtype, blocks, turns=1)
    assert builds == ["optimised"]

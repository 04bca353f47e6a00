"""A small recipe with something to tune, for the tests of the tuner, the lock and the gate."""

SOURCE = """
    __global__ void k(float* x, int n) {
      const int i = blockIdx.x * {{ BLOCK }} + threadIdx.x;
      if (i < n) x[i] += 1;
    }
"""
RECIPE = """
    args = ["x: inout f32[n]", "n: i32"]
    params = { BLOCK = [64, 128, 256] }
    launch = { grid = "cdiv(n, BLOCK)", block = "BLOCK" }
    reference = { x = "x + 1" }
    cases = [{ n = [1, 300] }]
    bench = [{ n = 1000 }]
"""


def by_block(times):
    return lambda plan: times[plan.config.params["BLOCK"]]


def by_choice(result, name, key="status"):
    return {each["choices"][name]: each[key] for each in result["candidates"]}

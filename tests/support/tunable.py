"""Small recipes that several tests share: one with something to tune, and one with structs."""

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
STRUCTS = """
    struct P { int n; const float* x; };
    __constant__ float w[4];
    __constant__ double bias;
    __global__ void k(P p, float* y) { if (threadIdx.x < p.n) y[threadIdx.x] = p.x[threadIdx.x] * w[threadIdx.x % 2] + bias; }
"""
STRUCTS_RECIPE = """
    args = ["x: f32[n]", "v: f32[m]", "y: out f32[n]"]
    structs = { p = { n = "n", x = "x" } }
    symbols = { w = "v", bias = "n / 2" }
    launch = { call = "k(p, y)", grid = 1, block = 32 }
    reference = { y = "x * v[np.arange(n) % 2] + n / 2" }
    cases = [{ n = 5, m = 2 }]
"""


def by_block(times):
    return lambda plan: times[plan.config.params["BLOCK"]]


def by_choice(result, name, key="status"):
    return {each["choices"][name]: each[key] for each in result["candidates"]}

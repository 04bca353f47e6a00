"""The registers of a wgmma in flight: misuses are found, and the usual pipelines pass."""

from contextlib import closing

import numpy as np
from recorded.programs import program

from kbuild.build.ptx.parser import parse_ptx
from kbuild.device.emulator.wgmma_registers import find_hazard
from kbuild.device.worker import DeviceWorker

HEAD = r"""
#define FENCE asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define COMMIT asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define WAIT(n) asm volatile("wgmma.wait_group.sync.aligned " #n ";" ::: "memory")
#define PIN(d) asm volatile("" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory")
#define PIN_A asm volatile("" : "+r"(a) :: "memory")
#define MMA(d, a) asm volatile( \
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1, 1, 1, 0;" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "l"(desc) : "memory")
#define WIDE(d, e, a) asm volatile( \
    "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%8,%8,%8}, %9, 1, 1, 1, 0;" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(e[0]), "+f"(e[1]), "+f"(e[2]), "+f"(e[3]) \
    : "r"(a), "l"(desc) : "memory")
#define LOOP _Pragma("unroll 1") for (int k = 0; k < n; ++k)
#define SUM(d) (d[0] + d[1] + d[2] + d[3])
#define KERNEL(name) \
  __global__ void name(const volatile unsigned* x, volatile float* y, int n) { \
    __shared__ __align__(128) unsigned b[256]; \
    b[threadIdx.x] = b[128 + threadIdx.x] = 0x3f803f80; \
    asm volatile("fence.proxy.async;" ::: "memory"); __syncthreads(); \
    const unsigned long long desc = (__cvta_generic_to_shared(b) & 0x3ffff) / 16 | 8ull << 16 | 16ull << 32; \
    float d[4] = {}, e[4] = {}; unsigned a = x[0], a2 = x[1]; y += threadIdx.x;
"""
OUT = "PIN(d); *y = SUM(d);"
RIGHT = {
    "a wait in each turn": f"LOOP {{ a = x[k]; FENCE; MMA(d, a); COMMIT; WAIT(0); }} {OUT}",
    "one group stays in flight": f"LOOP {{ PIN(d); FENCE; MMA(d, a); MMA(d, a2); COMMIT; WAIT(1); PIN(d); }} WAIT(0); {OUT}",
    "an unrolled loop with a remainder": f"for (int k = 0; k < n; ++k) {{ FENCE; MMA(d, 0x3f803f80); COMMIT; WAIT(1); }} WAIT(0); {OUT}",
    "two buffers of A": f"LOOP {{ a = x[k]; FENCE; MMA(d, a); COMMIT; WAIT(1); a2 = x[k]; FENCE; MMA(d, a2); COMMIT; WAIT(1); }} WAIT(0); {OUT}",
    "the next A is loaded early": f"LOOP {{ FENCE; MMA(d, a); COMMIT; a2 = x[k]; WAIT(0); PIN_A; a = a2; }} {OUT}",
    "one product is used while another runs": f"LOOP {{ FENCE; MMA(e, a); COMMIT; MMA(d, a2); COMMIT; WAIT(1); PIN(e); *y = SUM(e); WAIT(0); PIN(d); a2 = x[k]; d[0] *= 2; PIN(d); }} {OUT}",
    "only the last turn waits and stores": f"LOOP {{ FENCE; MMA(d, a); COMMIT; if (k == x[2]) WAIT(0); __syncthreads(); if (k == x[2]) {{ {OUT} }} }} WAIT(0); {OUT}",
    "accumulators take turns": f"LOOP {{ FENCE; if (k & 1) MMA(d, a); else MMA(e, a); COMMIT; WAIT(1); if (k & 1) {{ PIN(e); *y = SUM(e); }} else {{ {OUT} }} }} WAIT(0);",
    "a tile after another": f"LOOP {{ float d[4] = {{}}; for (int j = 0; j < n; ++j) {{ FENCE; MMA(d, a); COMMIT; WAIT(1); }} WAIT(0); {OUT} }}",
    "accumulators in local memory": "float f[8][4] = {}; LOOP { FENCE; MMA(f[k & 7], a); COMMIT; WAIT(0); } *y = SUM(f[n & 3]);",
}  # fmt: skip
WRONG = {
    "no wait": (f"FENCE; MMA(d, a); COMMIT; {OUT}", "reads its accumulators: a wgmma.wait_group"),
    "no commit": (f"FENCE; MMA(d, a); WAIT(0); {OUT}", "reads its accumulators: a wgmma.commit_group"),
    "the last wait leaves a group": (f"for (int k = 0; k < n; ++k) {{ FENCE; MMA(d, a); COMMIT; WAIT(1); }} {OUT}", "reads its accumulators"),
    "a tile is stored before its wait": (f"LOOP {{ float d[4] = {{}}; for (int j = 0; j < n; ++j) {{ FENCE; MMA(d, a); COMMIT; }} if (x[3]) {{ {OUT} }} WAIT(0); }}", "reads its accumulators"),
    "the wrong product is used": (f"FENCE; MMA(e, a); COMMIT; MMA(d, a); COMMIT; WAIT(1); {OUT} WAIT(0); PIN(e); *y = SUM(e);", "reads its accumulators"),
    "a rescaling in flight": (f"LOOP {{ d[1] *= 0.5f; PIN(d); FENCE; MMA(d, a); COMMIT; WAIT(1); }} WAIT(0); {OUT}", "reads its accumulators"),
    "a load into the accumulators": (f"LOOP {{ d[1] = *y; FENCE; MMA(d, a); COMMIT; }} WAIT(0); {OUT}", "writes its accumulators"),
    "A is loaded too early": (f"LOOP {{ a = x[k]; FENCE; MMA(d, a); COMMIT; WAIT(1); }} WAIT(0); {OUT}", "changes its registers of A"),
    "another shape": (f"FENCE; MMA(d, a); WIDE(d, e, a); COMMIT; WAIT(0); {OUT}", "has another shape"),
    "no fence at all": (f"MMA(d, 0x3f803f80); COMMIT; WAIT(0); {OUT}", "its first wgmma with no wgmma.fence"),
    "no fence after a rescaling": (f"FENCE; LOOP {{ MMA(d, a); COMMIT; WAIT(0); PIN(d); d[0] *= 2; }} {OUT}", "no wgmma.fence since `"),
    "no fence after a load of A": (f"FENCE; MMA(d, a); COMMIT; WAIT(0); a = x[2]; MMA(d, a); COMMIT; WAIT(0); {OUT}", "no wgmma.fence since `ld.volatile"),
}  # fmt: skip


def source(bodies):
    return HEAD + "".join(f"KERNEL(k{i}) {body} }}\n" for i, body in enumerate(bodies))


def write(box, bodies):
    box.kernel(
        source(bodies),
        """
        arch = "sm_90a"
        compiler = "nvrtc"
        args = ["x: u32[4]", "y: out f32[128]", "n: i32"]
        launch = { call = "k0", grid = 1, block = 128 }
        reference = { y = "np.full(128, 64)" }
        cases = [{ n = 4, x = "np.full(4, 0x3f803f80)" }]
        """,
        source="k.cu",
    )


def test_only_misuses_are_found(box):
    bodies = RIGHT | {name: body for name, (body, _) in WRONG.items()}
    write(box, bodies.values())
    ptx = program(box.folder / "k.toml", {}, {"n": 4}).built.artifact.ptx
    kernels = [each for each in parse_ptx(ptx).functions.values() if each.is_kernel]
    found = {}
    for name, kernel in zip(bodies, kernels, strict=True):
        wgmmas = [each for each in kernel.instructions() if "mma_async" in each.opcode]
        hazards = [find_hazard(kernel, each.operands) for each in wgmmas]
        assert hazards, name
        found[name] = [hazard for hazard in hazards if hazard]
    assert {name: found[name] for name in RIGHT if found[name]} == {}
    missed = {
        name: found[name]
        for name, (_, said) in WRONG.items()
        if not any(said in each.message and not each.is_warning for each in found[name])
    }
    assert missed == {}


def test_a_fault_names_both_lines(box):
    write(box, [WRONG["no wait"][0].replace("COMMIT;", "COMMIT;\n")])
    outcome = box.json("verify", "k.toml", "--device", "cpu")
    line = HEAD.strip().count("\n") + 2
    assert set(outcome.statuses) == {"fail"}
    assert f"k.cu:{line}:" in outcome.results[0]["message"]
    assert f"at line {line + 1} of the rendered source reads" in outcome.results[0]["message"]


def warnings_of(device, made):
    with device.open(made) as session:
        session.write("x", np.zeros(4, np.uint32))
        session.run(60)
        return [warning.message for warning in session.observations().warnings]


def test_what_the_compiler_may_have_caused_is_a_warning(box):
    # Without PIN_A, the compiler loads the next A straight into the registers of the old one.
    reused = RIGHT["the next A is loaded early"].replace("PIN_A;", "")
    write(box, [f"FENCE; a = x[2]; MMA(e, a); COMMIT; WAIT(0); PIN(e); a = x[3];\n{reused}"])
    with closing(DeviceWorker.first("cpu")) as remote:
        first, second = remote.call(warnings_of, program(box.folder / "k.toml", {}, {"n": 4}))
    assert "The fence comes before that access" in first
    assert "If the compiler has reused those registers" in second

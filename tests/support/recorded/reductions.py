"""cp.reduce.async.bulk: each operation and type, on every pair of edge values and on random ones."""

import numpy as np

from recorded.forms import spell
from recorded.operands import THREADS, bits_of, operand
from recorded.programs import program, run

PLAIN = {
    "global": [
        *spell("add.{u32,s32,u64,f32,f64,noftz.f16,noftz.bf16}"),
        *spell("{min,max}.{u32,s32,u64,s64,f16,bf16}"),
        *spell("{inc,dec}.u32"),
        *spell("{and,or,xor}.{b32,b64}"),
    ],
    "shared::cluster": [
        *spell("add.{u32,s32,u64}"),
        *spell("{min,max}.{u32,s32}"),
        *spell("{inc,dec}.u32"),
        *spell("{and,or,xor}.b32"),
    ],
}
TENSOR = [
    *spell("add.{u32,s32,u64,f32,f64,f16,bf16}"),
    *spell("{min,max}.{u32,s32,u64,s64,f16,bf16}"),
    *spell("{inc,dec}.u32"),
    *spell("{and,or,xor}.{u32,s32,u64}"),
]
HEAD = f"""
#include <kbuild/hopper.cuh>
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define SYNC PTX("barrier.cluster.arrive; barrier.cluster.wait;")
using u64 = unsigned long long;
constexpr int N = {THREADS};
__shared__ __align__(128) u64 source[N], target[N];
__device__ __noinline__ void copy(u64* to, const u64* from) {{
  for (int i = threadIdx.x; i < N; i += 32) to[i] = from[i];
  kb::fence_proxy_async(); SYNC;
}}
"""
WAIT = 'PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");'


def kind_of(form):
    return form.rpartition(".")[2]


def packed(form, position):
    """One side's operands, at the start of a row of u64."""
    values = operand(kind_of(form), position).astype(f"u{bits_of(kind_of(form)) // 8}")
    return np.frombuffer(values.tobytes().ljust(8 * THREADS, b"\0"), np.uint64)


def comparable(form, result):
    """Which NaN's payload survives an f64 addition is not specified."""
    if kind_of(form) != "f64":
        return result
    values = result.view(np.float64)
    return np.where(np.isnan(values), np.nan, values)


def run_plain_reductions(remote, folder):
    """The second block of a cluster reduces into global memory, or into the first block."""
    cases = [(space, form) for space, forms in PLAIN.items() for form in forms]
    body, parity = "", 0
    for space, form in cases:
        start = f"cp.reduce.async.bulk.{space}.shared::cta"
        size = THREADS * bits_of(kind_of(form)) // 8
        body += "copy(source, x);"
        if space == "global":
            body += f"""
              if (issues) {{ PTX("{start}.bulk_group.{form} [%0], [%1], {size};", "l"(y), "r"(from)); {WAIT} }}
              __syncthreads();"""
        else:
            body += f"""
              copy(target, y);
              if (issues) PTX("{start}.mbarrier::complete_tx::bytes.{form} [%0], [%1], {size}, [%2];",
                              "r"(kb::in_block(0, target)), "r"(from), "r"(kb::in_block(0, &word)));
              if (blockIdx.x == 0) {{
                if (threadIdx.x == 0) bar.arrive_expecting({size});
                bar.wait({parity});
                for (int i = threadIdx.x; i < N; i += 32) y[i] = target[i];
              }}
              SYNC;"""
            parity ^= 1
        body += "x += N, y += N;\n"
    (folder / "plain.cu").write_text(f"""{HEAD}
        __global__ void k(const u64* x, u64* y) {{
          __shared__ u64 word; const kb::Barrier bar{{word}};
          if (threadIdx.x == 0) bar.init(1), kb::publish_barriers();
          const bool issues = blockIdx.x == 1 && threadIdx.x == 0;
          const unsigned from = kb::shared_address(source);
          {body}
        }}""")
    shape = f"u64[{len(cases)}, {THREADS}]"
    (folder / "plain.toml").write_text(
        f'source = "plain.cu"\ncompiler = "nvrtc"\nargs = ["x: {shape}", "y: inout {shape}"]\n'
        "launch = { grid = 2, block = 32, cluster = 2 }\n"
    )
    inputs = {
        name: np.stack([packed(form, position) for _, form in cases])
        for position, name in enumerate("yx")
    }
    (results,) = remote.call(run, program(folder / "plain.toml", {}, {}), inputs)
    return {
        f"cp.reduce.async.bulk.{space}.{form}": comparable(form, result)
        for (space, form), result in zip(cases, results, strict=True)
    }


def run_tensor_reductions(remote, folder):
    """Each type has a tensor, in which each operation has a box of 24 rows."""
    by_kind = {}
    for form in TENSOR:
        by_kind.setdefault(kind_of(form), []).append(form)
    ordered = [form for own in by_kind.values() for form in own]
    body, args, maps = "", [f"x: u64[{len(TENSOR)}, {THREADS}]"], ""
    for kind, own in by_kind.items():
        args.append(f"y_{kind}: inout {kind.replace('s', 'i')}[{24 * len(own)}, 32]")
        maps += f'map_{kind} = {{ buffer = "y_{kind}", box = [24, 32], swizzle = 0 }}\n'
        for i, form in enumerate(own):
            name = f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{form.split('.')[0]}"
            body += f"""
              copy(source, x); x += N;
              if (threadIdx.x == 0) {{
                PTX("{name}.bulk_group [%0, {{0, {24 * i}}}], [%1];", "l"(&map_{kind}), "r"(kb::shared_address(source)));
                {WAIT}
              }}
              __syncthreads();"""
    parameters = "".join(f", const __grid_constant__ kb::TensorMap map_{kind}" for kind in by_kind)
    (folder / "tensor.cu").write_text(
        f"{HEAD}__global__ void k(const u64* x{parameters}) {{ {body} }}\n"
    )
    call = f"k(x, {', '.join(f'map_{kind}' for kind in by_kind)})"
    (folder / "tensor.toml").write_text(
        f'source = "tensor.cu"\ncompiler = "nvrtc"\nargs = {args}\n'
        f'launch = {{ call = "{call}", grid = 1, block = 32 }}\n[tensor_maps]\n{maps}'
    )
    made = program(folder / "tensor.toml", {}, {})
    inputs = {"x": np.stack([packed(form, 1) for form in ordered])}
    for kind, own in by_kind.items():
        buffer = made.plan.buffers[f"y_{kind}"]
        bits = np.tile(operand(kind, 0).astype(f"u{buffer.dtype.size}"), len(own))
        inputs[buffer.name] = bits.view(buffer.dtype.numpy).reshape(buffer.shape)
    boxes = [box for y in remote.call(run, made, inputs) for box in y.reshape(-1, THREADS)]
    return {
        f"cp.reduce.async.bulk.tensor.{form}": comparable(form, box.view(f"u{box.itemsize}"))
        for form, box in zip(ordered, boxes, strict=True)
    }

#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;
__global__ void matmul(const bf16* a, const bf16* b, bf16* c, int n, int k) {
  __shared__ __align__(16) bf16 as[16][24];
  int lane = threadIdx.x, group = lane / 4, pair = lane % 4 * 2;
  float d[4] = {};
  for (int i = 0; i < k; i += 16) {
    *(uint4*)&as[lane / 2][lane % 2 * 8] = *(const uint4*)(a + (blockIdx.y * 16 + lane / 2) * k + i + lane % 2 * 8);
    __syncwarp();
    unsigned fa[4], address = __cvta_generic_to_shared(&as[lane % 16][lane / 16 * 8]);
    // BUG the quadrants are in the wrong order: [lane % 16][lane / 16 * 8] => [lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fa[0]), "=r"(fa[1]), "=r"(fa[2]), "=r"(fa[3]) : "r"(address) : "memory");
    const unsigned* row = (const unsigned*)(b + (blockIdx.x * 8 + group) * k + i + pair);
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 // BUG the operands are taken as f16: bf16.bf16 => f16.f16
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(fa[0]), "r"(fa[1]), "r"(fa[2]), "r"(fa[3]), "r"(row[0]), "r"(row[4]));
    __syncwarp();
  }
  for (int j = 0; j < 4; ++j)
    c[(blockIdx.y * 16 + group + j / 2 * 8) * n + blockIdx.x * 8 + pair + j % 2] = __float2bfloat16(d[j]);
    // BUG the low bits are cut off: __float2bfloat16(d[j]) => __ushort_as_bfloat16(__float_as_uint(d[j]) >> 16)
}

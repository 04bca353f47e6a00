#include <cuda_fp16.h>

constexpr int HEAD_SIZE = 64;
constexpr int PAGE_SIZE = 8;

// Decoding with a paged cache and grouped queries. One warp for each (head, sequence), two dimensions in each lane.
__global__ void paged_attention(const half* __restrict__ q, const half* __restrict__ k_cache,
                                const half* __restrict__ v_cache, const int* __restrict__ page_table,
                                const int* __restrict__ seq_lens, half* __restrict__ out, int num_heads,
                                int num_kv_heads, int max_pages) {
  const int head = blockIdx.x, seq = blockIdx.y, lane = threadIdx.x;
  const int kv_head = head / (num_heads / num_kv_heads);
  // BUG the groups are interleaved: head / (num_heads / num_kv_heads) => head % num_kv_heads
  const size_t q_at = ((size_t)seq * num_heads + head) * HEAD_SIZE + lane;
  const float q0 = __half2float(q[q_at]), q1 = __half2float(q[q_at + 32]);

  float m = -INFINITY, l = 0.f, acc0 = 0.f, acc1 = 0.f;
  const int seq_len = seq_lens[seq];
  // BUG the unused end of the last page is attended to: seq_lens[seq] => (seq_lens[seq] + PAGE_SIZE - 1) / PAGE_SIZE * PAGE_SIZE
  for (int t = 0; t < seq_len; ++t) {
    const size_t page = page_table[seq * max_pages + t / PAGE_SIZE];
    const size_t at = ((page * PAGE_SIZE + t % PAGE_SIZE) * num_kv_heads + kv_head) * HEAD_SIZE + lane;
    float qk = q0 * __half2float(k_cache[at]) + q1 * __half2float(k_cache[at + 32]);
#pragma unroll
    for (int mask = 16; mask >= 1; mask /= 2) qk += __shfl_xor_sync(0xffffffff, qk, mask);
    qk *= 0.125f;

    const float m_new = fmaxf(m, qk);
    const float rescale = __expf(m - m_new), p = __expf(qk - m_new);
    l = l * rescale + p;
    // BUG the denominator is not rescaled: l * rescale + p => l + p
    acc0 = acc0 * rescale + p * __half2float(v_cache[at]);
    acc1 = acc1 * rescale + p * __half2float(v_cache[at + 32]);
    m = m_new;
  }
  out[q_at] = __float2half(acc0 / l);
  out[q_at + 32] = __float2half(acc1 / l);
}

// What sm_90 adds for pipelines: clusters, mbarriers, the copy engine (TMA) and WGMMA's operands.
#pragma once

namespace kb {

// The type of a kernel parameter that takes one of a recipe's [tensor_maps]. Declare it
// `const __grid_constant__`. CUtensorMap does as well.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// ---- Clusters

__device__ __forceinline__ unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ unsigned in_block(unsigned rank, const void* pointer) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// The two halves of a cluster's barrier that orders nothing but `publish_barriers`.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// ---- mbarriers

// A phase ends when all arrivals, and all bytes that they announced, are in.
struct Barrier {
  unsigned long long& word;

  __device__ void init(unsigned arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive_expecting(unsigned bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  __device__ void arrive_in_block(unsigned rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, &word))
                 : "memory");
  }
  // Waits for the phase of this parity to end. On a new barrier, parity 1 has ended.
  __device__ void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        " @!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ unsigned address() const { return shared_address(&word); }
};

// Call after `init`, and before the barrier that lets other threads use them.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A place in a ring of stages.
template <int Stages>
struct Ring {
  unsigned stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
};

// Stores in block `rank`, and counts the bytes in at that block's barrier.
__device__ __forceinline__ void send(unsigned rank, float2* to, float2 value, Barrier barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(in_block(rank, to)),
      "f"(value.x), "f"(value.y), "r"(in_block(rank, &barrier.word))
      : "memory");
}

// ---- The copy engine, for maps of two axes

__device__ __forceinline__ void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How long L2 should keep what a copy touches.
struct Policy {
  unsigned long long bits;
  __device__ explicit Policy(bool is_used_once) {
    if (is_used_once)
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
    else
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(bits));
  }
};

// Starts to copy the box whose corner is at (row, col). Zeros come from outside the tensor.
__device__ __forceinline__ void load_box(void* to, const TensorMap& map, int row, int col,
                                         Barrier barrier, Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "l"(policy.bits)
      : "memory");
}

// The same, to the same place and barrier in each block whose bit is set in `ranks`.
__device__ __forceinline__ void multicast_box(void* to, const TensorMap& map, int row, int col,
                                              Barrier barrier, Policy policy,
                                              unsigned short ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "h"(ranks), "l"(policy.bits)
      : "memory");
}

// Starts to store a box, less what lies outside the tensor, as a group of its own.
__device__ __forceinline__ void store_box(const TensorMap& map, int row, int col,
                                          const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(shared_address(from))
      : "memory");
}

// Waits until all of this thread's stores but the latest `Pending` have read their source.
template <int Pending>
__device__ __forceinline__ void wait_for_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Lets the copy engine and the tensor cores see this thread's stores to shared memory.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- WGMMA

// Describes a swizzled tile whose rows run along k, from a row that is a multiple of 8.
template <class Tile>
__device__ __forceinline__ unsigned long long descriptor(const Tile& tile, int row, int col) {
  constexpr unsigned long long span = Tile::swizzle, mode = span == 128 ? 1 : span == 64 ? 2 : 3;
  static_assert(span != 0, "give this tile a swizzle");
  const unsigned start = (shared_address(&tile(0, 0)) & 0x3ffff) / 16 + row * (span / 16);
  const unsigned low = start + Tile::index(0, col) * sizeof(tile(0, 0)) / 16;
  return mode << 62 | span / 2 << 32 | low;
}

// Stores four 8 x 8 matrices of 16-bit pairs. Lane 8m + r gives the place of row r of matrix m.
__device__ __forceinline__ void store_matrices(void* row, const unsigned (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

}  // namespace kb

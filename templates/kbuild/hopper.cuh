// The sm_90 instructions that pipelines need: clusters, programmatic dependent launch, mbarriers,
// TMA, and the operands of WGMMA.
#pragma once

namespace kb {

// A kernel takes one of a recipe's [tensor_maps] as a `const __grid_constant__` parameter of this
// type, or of type CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Returns the 32-bit address that PTX's shared-memory instructions take.
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// ---- Clusters

__device__ __forceinline__ unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns the address of the same shared variable in the cluster's block `rank`.
__device__ __forceinline__ unsigned remote_shared_address(unsigned rank, const void* pointer) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Arrives at the cluster's barrier. It orders no memory accesses, except the initialisation of
// mbarriers before a `fence_barrier_init`.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Arrives and waits. Afterwards each thread sees what the whole cluster wrote before it.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  cluster_wait();
}

// ---- Programmatic dependent launch, for a launch that has `overlap = true`

// Lets the next kernel start before this one has finished.
__device__ __forceinline__ void launch_dependent_grids() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Waits until the previous kernel has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_grid() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// ---- Warp specialisation (sm_90a). A whole warpgroup must make these calls together.

// Shrinks each thread's register allocation to `Registers`, a multiple of 8.
template <int Registers>
__device__ __forceinline__ void warpgroup_release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Grows it to `Registers`, and waits until other warpgroups have released enough.
template <int Registers>
__device__ __forceinline__ void warpgroup_acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// ---- mbarriers

// An MBarrier refers to an mbarrier in shared memory. A phase completes once all its arrivals, and
// all the transaction bytes that they announced, are in.
struct MBarrier {
  unsigned long long& word;

  __device__ void init(unsigned arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Arrives, and makes the phase also wait for `bytes` of asynchronous copies.
  __device__ void arrive_expect_tx(unsigned bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives at the same barrier in the cluster's block `rank`.
  __device__ void arrive_remote(unsigned rank) const {
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_shared_address(rank, &word))
        : "memory");
  }

  // Waits until the phase of this parity has completed. On a new barrier, wait(1) returns at once.
  __device__ void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        " @!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ unsigned address() const { return shared_address(&word); }
};

// Makes initialised mbarriers visible to the cluster. Call it after `init`, and before the block's
// or cluster's barrier that lets other threads use them.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A producer or a consumer keeps its place in a circular buffer of stages with this. The parity
// flips each time the buffer wraps around.
template <int Stages>
struct PipelineState {
  unsigned stage = 0;
  unsigned parity = 0;

  __device__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Stores `value` in the shared memory of block `rank`, and counts its 8 bytes as a transaction on
// that block's `barrier`.
__device__ __forceinline__ void store_remote_async(unsigned rank, void* to, float2 value,
                                                   MBarrier barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(remote_shared_address(rank, to)),
      "f"(value.x), "f"(value.y), "r"(remote_shared_address(rank, &barrier.word))
      : "memory");
}

// ---- TMA, for tensor maps of two axes

__device__ __forceinline__ void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A CachePolicy is a copy's L2 eviction priority: data that is used once is evicted first.
struct CachePolicy {
  unsigned long long bits;

  __device__ explicit CachePolicy(bool is_used_once) {
    if (is_used_once)
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
    else
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(bits));
  }
};

// Starts to load the box whose corner is at (row, col), and counts its bytes on `barrier`.
// Elements outside the tensor are loaded as zeros.
__device__ __forceinline__ void tma_load(void* to, const TensorMap& map, int row, int col,
                                         MBarrier barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "l"(policy.bits)
      : "memory");
}

// Does a `tma_load` for each block whose bit is set in `ranks`, to the same address and with the
// same barrier in each.
__device__ __forceinline__ void tma_load_multicast(void* to, const TensorMap& map, int row, int col,
                                                   MBarrier barrier, CachePolicy policy,
                                                   unsigned short ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "h"(ranks), "l"(policy.bits)
      : "memory");
}

// Starts to store a box, and commits it as a bulk group of its own. Elements outside the tensor are
// dropped.
__device__ __forceinline__ void tma_store(const TensorMap& map, int row, int col,
                                          const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(shared_address(from))
      : "memory");
}

// Waits until this thread's TMA stores, except the latest `Pending`, have read their shared memory.
template <int Pending>
__device__ __forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Makes this thread's stores to shared memory visible to the async proxy: TMA and WGMMA.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- WGMMA

// Returns a descriptor's code for a swizzle of 128, 64 or 32 bytes.
__device__ constexpr int wgmma_swizzle_mode(int bytes) {
  if (bytes == 128) return 1;
  if (bytes == 64) return 2;
  return 3;
}

// Returns the matrix descriptor of a swizzled, k-major shared tile, starting at (row, col). `row`
// must be a multiple of 8.
template <class Tile>
__device__ __forceinline__ unsigned long long wgmma_descriptor(const Tile& tile, int row, int col) {
  static_assert(Tile::swizzle != 0, "give this tile a swizzle");
  // A descriptor counts addresses and strides in units of 16 bytes.
  constexpr int unit = 16;
  constexpr unsigned address_mask = 0x3ffff;
  constexpr int stride_shift = 32;
  constexpr int mode_shift = 62;

  constexpr unsigned long long row_bytes = Tile::swizzle;
  constexpr unsigned long long mode = wgmma_swizzle_mode(Tile::swizzle);
  constexpr unsigned long long stride = 8 * row_bytes / unit;  // from one 8 rows to the next
  const unsigned row_start =
      (shared_address(&tile(0, 0)) & address_mask) / unit + row * (row_bytes / unit);
  const unsigned start = row_start + Tile::index(0, col) * sizeof(tile(0, 0)) / unit;
  return mode << mode_shift | stride << stride_shift | start;
}

// Stores four 8 x 8 matrices of 16-bit elements. Each lane holds one pair of elements of each, and
// lane 8 * m + r passes the address of row r of matrix m.
__device__ __forceinline__ void stmatrix_x4(void* row, const unsigned (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

// ---- Compatibility names. Users' templates rely on these, so they must keep working.

struct Barrier : MBarrier {
  __device__ void arrive_expecting(unsigned bytes) const { arrive_expect_tx(bytes); }
  __device__ void arrive_in_block(unsigned rank) const { arrive_remote(rank); }
};

template <int Stages>
using Ring = PipelineState<Stages>;
using Policy = CachePolicy;

__device__ __forceinline__ unsigned in_block(unsigned rank, const void* pointer) {
  return remote_shared_address(rank, pointer);
}
__device__ __forceinline__ void cluster_arrive() { cluster_arrive_relaxed(); }
__device__ __forceinline__ void publish_barriers() { fence_barrier_init(); }
__device__ __forceinline__ void publish_shared() { fence_proxy_async(); }
__device__ __forceinline__ void prefetch(const TensorMap& map) { prefetch_tensor_map(map); }
__device__ __forceinline__ void send(unsigned rank, float2* to, float2 value, Barrier barrier) {
  store_remote_async(rank, to, value, barrier);
}
__device__ __forceinline__ void load_box(void* to, const TensorMap& map, int row, int col,
                                         Barrier barrier, Policy policy) {
  tma_load(to, map, row, col, barrier, policy);
}
__device__ __forceinline__ void multicast_box(void* to, const TensorMap& map, int row, int col,
                                              Barrier barrier, Policy policy,
                                              unsigned short ranks) {
  tma_load_multicast(to, map, row, col, barrier, policy, ranks);
}
__device__ __forceinline__ void store_box(const TensorMap& map, int row, int col,
                                          const void* from) {
  tma_store(map, row, col, from);
}
template <int Pending>
__device__ __forceinline__ void wait_for_sources() {
  tma_store_wait_read<Pending>();
}
template <class Tile>
__device__ __forceinline__ unsigned long long descriptor(const Tile& tile, int row, int col) {
  return wgmma_descriptor(tile, row, col);
}
__device__ __forceinline__ void store_matrices(void* row, const unsigned (&pairs)[4]) {
  stmatrix_x4(row, pairs);
}

}  // namespace kb

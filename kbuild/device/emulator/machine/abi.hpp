// The interface between a translated kernel and the machine that runs it.
//
// Every kernel's library is compiled with this header, so it includes no standard header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;

// unoptimised.hpp may have defined these two already.
#ifndef KB_INLINE
#define KB_INLINE inline __attribute__((always_inline))
#define KB_UNOPTIMISED
#endif

template <class To, class From>
KB_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// These two access host memory at any alignment, with no checks.
template <class T>
KB_INLINE T read_as(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KB_INLINE void write_as(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

KB_INLINE double power_of_two(int exponent) { return bit_cast<double>(u64(1023 + exponent) << 52); }

constexpr u32 full_mask = ~0u;

// The generic address space is divided into regions of 2^40 bytes, and each buffer has its own.
// A buffer starts in the middle of its region, so a fault can name the buffer even when the access
// is far outside it. address_map.py has the same numbers.
constexpr int region_shift = 40;
enum : u64 { shared_region = 1, local_region, function_region, param_region, first_buffer_region };
constexpr u64 shared_base = u64(shared_region) << region_shift;
constexpr u64 local_base = u64(local_region) << region_shift;
constexpr u64 param_base = u64(param_region) << region_shift;
// Each block of a cluster has a window of 2^24 bytes in the shared region, in order of rank.
constexpr int window_shift = 24;

// The memory order of an access or a fence is a combination of these flags.
enum : u32 {
  weak = 0,
  strong = 1,         // The access is atomic or volatile.
  block_scope = 2,    // With `strong`: the scope is .cta.
  cluster_scope = 4,  // With `strong`: the scope is .cluster. With neither, it is .gpu or .sys.
  releases = 8,
  acquires = 16,
  sequential = 32,    // The fence is a membar or a fence.sc, as __threadfence() is.
  non_coherent = 64,  // The load is an ld.global.nc.
  bypasses_l1 = 128,  // The load is an ld.cg or an ld.cv.
};

// The accesses that a fence orders. Each of these includes those after it.
enum class Reach : u8 {
  all_memory,
  cluster_shared,  // .sync_restrict::shared::cluster
  own_shared,      // .sync_restrict::shared::cta
  mbarrier_init,
};
constexpr int reach_count = 4;

// The special registers. The first seven have x, y and z, and are read from Thread::geometry.
enum class Special : u32 {
  ntid,
  ctaid,
  nctaid,
  clusterid,
  nclusterid,
  cluster_ctaid,
  cluster_nctaid,
  cluster_ctarank,
  cluster_nctarank,
  is_explicit_cluster,
  warpid,
  nwarpid,
  smid,
  nsmid,
  dynamic_smem_size,
  workspace,
  clock,
};
constexpr u32 geometry_registers = u32(Special::cluster_nctaid) + 1;

// The part of a thread's state that translated code uses directly.
struct Thread {
  u32 tid[3];
  u32 laneid;
  u32 shared_window;         // The address at which this block's shared memory starts.
  s32 branches_left;         // The thread yields after this many more backward branches.
  u64* basic_block_hits;     // How often each basic block has been executed.
  u8* branch_ways;           // Two flags for each guarded instruction: skipped, and executed.
  const u8* params;          // The kernel's parameters.
  const u32 (*geometry)[3];  // Indexed by Special, then by axis.
};

using Kernel = void (*)(Thread&);
// `slots` points to the bytes of each result, and then of each parameter.
using DeviceFunction = void (*)(Thread&, u8* const* slots);

// Executes a warp instruction for all lanes in `members`. Each lane's record has its operands, and
// receives its results.
using WarpOperation = void (*)(void* const* records, u32 members);

template <class Record>
KB_INLINE Record& record_of(void* const* records, u32 lane) {
  return *static_cast<Record*>(records[lane]);
}

enum class WarpSync : u32 {
  exchange,    // shfl, vote and the like. They order memory only if all live lanes take part.
  syncwarp,    // bar.warp.sync. It orders memory among the lanes of its mask.
  whole_warp,  // An .aligned instruction, which all 32 lanes must execute.
};

enum class Rounding : u32 { nearest, zero, down, up, away };
enum class FloatOp : u32 { add, mul, fma, div, sqrt };

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity = true;

  // Returns the exponent of the smallest normal number.
  constexpr int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
};

enum class WgmmaType : u32 { f16, bf16, tf32, s8, u8, e4m3, e5m2 };

// How a tensor core aligns the terms of a sum.
struct TensorAlignment {
  int min_exponents[3];  // Of A, B and C. A subnormal number counts as having that exponent.
  int kept_bits;         // Below the leading bit of the largest term.
};

// What a wgmma's modifiers and immediate operands say. Each pair is for A, then B.
struct WgmmaForm {
  u32 n;
  WgmmaType types[2];
  int signs[2];
  bool is_transposed[2];
  bool accumulates_in_f16;
  bool saturates;
};

// Which bits of a register are undefined, and why. See undefined_values.cpp.
struct Taint {
  u64 bits;
  u32 origin;
};

// How an instruction passes undefined values between registers and memory.
enum class Carry : u32 {
  nothing,   // It uses what it reads, so that must be defined.
  bytes,     // Each byte goes from its source to its target. An atomic mixes the two.
  exchange,  // An atomic that replaces what it reads.
  matrix_move,
  matrix_product,
};

// What a matrix instruction's result register holds.
enum class MatrixResult : u32 { moved, f16, f32, f64, integer };

// A `site` is the number of a PTX instruction, which lets a fault be traced to its source line.
// All addresses are generic.
extern "C" {

// scheduler.cpp
u64 kb_special(Thread&, Special);
void kb_yield(Thread&, u32 site);

// memory.cpp
void kb_load(Thread&, u32 site, u64 address, void* to, u32 size, u32 order);
void kb_store(Thread&, u32 site, u64 address, const void* from, u32 size, u32 order);
void kb_atomic(Thread&, u32 site, u64 address, void* old, u32 size, u32 order,
               void (*update)(void* target, const void* operands), const void* operands);
u32 kb_push_frame(Thread&, u32 site, u32 bytes, u32 alignment, u32* previous_top);
void kb_pop_frame(Thread&, u32 previous_top);

// happens_before.cpp
void kb_fence(Thread&, u32 order, Reach);

// overlap.cpp
void kb_wait_for_previous_grid(Thread&);
void kb_launch_dependents(Thread&);

// async_copies.cpp
void kb_cp_async(Thread&, u32 site, u64 to, u64 from, u32 size, u32 source_size);
void kb_cp_async_commit(Thread&);
void kb_cp_async_wait(Thread&, u32 pending_groups);
void kb_cp_async_arrive(Thread&, u32 site, u64 mbarrier, bool is_noinc);
void kb_st_async(Thread&, u32 site, u64 to, const void* from, u32 size, u64 mbarrier);
// A bulk copy with an `mbarrier` loads into shared memory, and one with 0 stores from it.
// `multicast_mask` has a bit for each block that receives a load, or is 0 for no multicast.
void kb_bulk_copy(Thread&, u32 site, u64 to, u64 from, u32 size, u64 mbarrier, u32 multicast_mask);
void kb_tensor_copy(Thread&, u32 site, u64 shared, u64 map_address, const s32* coordinates,
                    u32 axes, u64 mbarrier, u32 multicast_mask);
void kb_bulk_commit(Thread&);
void kb_bulk_wait(Thread&, u32 pending_groups, bool only_for_reads);

// proxies.cpp
enum : u32 { shared_space = 1, global_space = 2 };
void kb_proxy_fence(Thread&, u32 spaces);

// mbarrier.cpp
void kb_mbarrier_init(Thread&, u32 site, u64 address, u32 count);
void kb_mbarrier_invalidate(Thread&, u32 site, u64 address);
u64 kb_mbarrier_arrive(Thread&, u32 site, u64 address, u32 count, s32 tx_bytes, bool drops,
                       bool is_relaxed);
bool kb_mbarrier_test(Thread&, u32 site, u64 address, u64 state, bool is_parity, bool may_suspend);

// wgmma.cpp. `a_registers` is null if A is in shared memory.
void kb_wgmma(Thread&, u32 site, const WgmmaForm&, u32* accumulators, const u32* a_registers,
              u64 a_descriptor, u64 b_descriptor, bool accumulates);
void kb_wgmma_commit(Thread&, u32 site);
void kb_wgmma_wait(Thread&, u32 site, u32 pending_groups);

// barriers.cpp. kb_barrier returns how many threads voted true, and sets how many waited.
u32 kb_barrier(Thread&, u32 site, u32 id, u32 count, bool waits, bool is_aligned, bool vote,
               u32* waiters);
void kb_cluster_arrive(Thread&, u32 site, bool is_relaxed);
void kb_cluster_wait(Thread&, u32 site);

// warp_sync.cpp
void kb_warp_sync(Thread&, u32 site, u32 mask, WarpSync, WarpOperation, void* record);
u32 kb_active_mask(Thread&, u32 site);

// undefined_values.cpp. Only a kernel that tracks undefined values calls these, but for the first.
void kb_absent_lane(Thread&, u32 site, u32 source_lane);
// `how` continues a sentence whose subject is the value.
void kb_use(Thread&, u32 site, Taint, const char* how);
// This comes before each instruction that may access memory. `unit` is a matrix element's size.
void kb_carry(Thread&, Carry, u32 unit);
// These two set a part of what the instruction will store, and get a part of what it has loaded.
void kb_taint_stored(Thread&, u32 offset, u32 size, Taint);
Taint kb_taint_loaded(Thread&, u32 offset, u32 size);
// Loads or stores the taint of a called function's parameter.
void kb_taint_parameter(Thread&, const void* slot, u32 size, bool is_store);
// Returns the taint of one lane, of all lanes, or of a ballot. All lanes of `mask` call this.
enum : u32 { from_all_lanes = 32, from_ballot };
Taint kb_exchange_taint(Thread&, u32 site, u32 mask, u32 source, Taint);
// Returns the bits to set in an operand of a matrix instruction.
u64 kb_matrix_operand(Thread&, Taint);
Taint kb_matrix_result(Thread&, u64 value, MatrixResult);
// This comes before a wgmma with f32 sums, which reads and sets its accumulators' taints itself.
// `numbers` has the index of each in `taints`.
void kb_track_sums(Thread&, Taint* taints, const u32* numbers);
Taint kb_ldmatrix_result(Thread&, u32 matrix, bool is_transposed);

// printf.cpp. It returns the number of arguments.
u32 kb_printf(Thread&, u32 site, u64 format, u64 arguments);

// faults.cpp
// Faults if `meant`, which is `address` as 64-bit arithmetic gives it, is elsewhere in a buffer.
void kb_check_wide_address(Thread&, u32 site, u64 address, u64 meant);
// In these two, `what` continues a sentence whose subject is the thread.
[[noreturn]] void kb_trap(Thread&, u32 site, const char* what);
[[noreturn]] void kb_misaligned(Thread&, u32 site, const char* what);
[[noreturn]] void kb_assert_failed(Thread&, u32 site, u64 message);
[[noreturn]] void kb_unsupported(Thread&, u32 site);

// rounding.cpp
// Rounds (-1)^negative * significand * 2^exponent to a format, and returns its bits.
u64 kb_round(bool negative, u64 significand, int exponent, FloatFormat, Rounding, bool saturate);
u64 kb_narrow(double, FloatFormat, Rounding, bool saturate);
double kb_widen(u32 bits, FloatFormat);
// These compute an operation that rounds towards zero, down or up.
float kb_directed_f32(FloatOp, Rounding, float, float, float);
double kb_directed_f64(FloatOp, Rounding, double, double, double);
// Computes fma.rn.f32, from bits to bits.
u32 kb_fma_f32(u32 a, u32 b, u32 c) noexcept __attribute__((const));
// Computes a[0] * b[0] + ... + c as a tensor core does, without the final rounding.
double kb_tensor_dot(const double* a, const double* b, int count, double c, TensorAlignment);
}

// Holds a function's part of its thread's local memory until the function returns.
struct StackFrame {
  Thread& thread;
  u32 previous_top;
  u32 base;

  StackFrame(Thread& t, u32 site, u32 bytes, u32 alignment)
      : thread(t), base(kb_push_frame(t, site, bytes, alignment, &previous_top)) {}
  ~StackFrame() { kb_pop_frame(thread, previous_top); }
};

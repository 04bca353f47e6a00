// What a translated kernel and the runtime know of each other. It includes nothing, to compile
// fast.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;

#define KB_INLINE inline __attribute__((always_inline))

template <class To, class From>
KB_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
KB_INLINE T peek(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KB_INLINE void poke(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// A generic address holds a region's number above bit 40. A buffer starts in the middle of its
// region, so that an access far outside it still names it. layout.py has the same numbers.
constexpr int region_shift = 40;
enum : u64 { shared_region = 1, local_region, function_region, param_region, first_buffer_region };
constexpr u64 shared_base = u64(shared_region) << region_shift;
constexpr u64 local_base = u64(local_region) << region_shift;
constexpr u64 param_base = u64(param_region) << region_shift;
constexpr int window_shift =
    24;  // a shared address holds its block's rank in the cluster above this

// How an access takes part in synchronisation.
enum : u32 {
  weak = 0,
  strong = 1,
  narrow = 2 /* with strong: only within the block */,
  releases = 4,
};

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

struct Thread {
  u32 tid[3];
  u32 laneid;
  u32 window;  // where this block's shared memory starts
  s32 fuel;    // backward branches until the next turn of the other threads
  u64* hits;   // for each run of instructions, how often it was executed
  const u8* params;
  const u32 (*place)[3];  // the first Specials, which have three axes
};

using Kernel = void (*)(Thread&);
using Function = void (*)(Thread&, u8* const* slots);
// Computes a warp-wide instruction from the record of each lane in `members`.
using Combine = void (*)(void* const* records, u32 members);
enum class Meeting : u32 { exchange, sync, whole_warp };
enum class Rounding : u32 { nearest, zero, down, up, away };
enum class Operation : u32 { add, mul, fma, div, sqrt };

enum class Factor : u32 { f16, bf16, tf32, s8, u8 };

struct Product {  // the form of a WGMMA
  u32 n;
  Factor types[2];
  int signs[2];
  bool is_transposed[2], sums_in_f16, saturates;
};

struct Format {
  int exponent_bits, fraction_bits;
  bool has_infinity = true;
};

// A `site` numbers an instruction, so that a fault can be traced to its line.
extern "C" {
u64 kb_special(Thread&, Special);
void kb_load(Thread&, u32 site, u64 address, void* to, u32 size, u32 order);
void kb_store(Thread&, u32 site, u64 address, const void* from, u32 size, u32 order);
void kb_atomic(Thread&, u32 site, u64 address, void* old, u32 size, u32 order,
               void (*update)(void* cell, const void* operands), const void* operands);
void kb_fence(Thread&, u32 order);
void kb_copy_async(Thread&, u32 site, u64 to, u64 from, u32 size, u32 from_size);
void kb_commit_copies(Thread&);
void kb_wait_copies(Thread&, u32 groups_left);
void kb_arrive_after_copies(Thread&, u32 site, u64 barrier, bool is_counted);
void kb_store_async(Thread&, u32 site, u64 to, const void* from, u32 size, u64 barrier);
// A bulk copy with a `barrier` goes to shared memory, in each block of `ranks` if that is not 0.
void kb_copy_bulk(Thread&, u32 site, u64 to, u64 from, u32 size, u64 barrier, u32 ranks);
void kb_copy_box(Thread&, u32 site, u64 shared, u64 map, const s32* corner, u32 axes, u64 barrier,
                 u32 ranks);
void kb_commit_bulk(Thread&);
void kb_wait_bulk(Thread&, u32 groups_left, bool only_for_reads);
void kb_proxy_fence(Thread&);
void kb_mbarrier_init(Thread&, u32 site, u64 address, u32 count);
void kb_mbarrier_invalidate(Thread&, u32 site, u64 address);
u64 kb_mbarrier_arrive(Thread&, u32 site, u64 address, u32 count, s32 bytes, bool drops,
                       bool is_relaxed);
bool kb_mbarrier_test(Thread&, u32 site, u64 address, u64 state, bool is_parity, bool may_sleep);
void kb_wgmma(Thread&, u32 site, const Product&, u32* sums, const u32* a, u64 a_descriptor,
              u64 b_descriptor, bool adds);
void kb_commit_wgmma(Thread&, u32 site);
void kb_wait_wgmma(Thread&, u32 site, u32 groups_left);
u32 kb_barrier(Thread&, u32 site, u32 id, u32 count, bool waits, bool aligned, bool vote,
               u32* arrivals);
void kb_cluster_arrive(Thread&, u32 site, bool relaxed);
void kb_cluster_wait(Thread&, u32 site);
void kb_meet(Thread&, u32 site, u32 mask, Meeting, Combine, void* record);
u32 kb_active_mask(Thread&, u32 site);
void kb_take_turns(Thread&, u32 site);
u32 kb_enter(Thread&, u32 site, u32 bytes, u32 alignment, u32* previous);
void kb_leave(Thread&, u32 previous);
[[noreturn]] void kb_trap(Thread&, u32 site, const char* what);
[[noreturn]] void kb_assert_failed(Thread&, u32 site, u64 message);
[[noreturn]] void kb_unsupported(Thread&, u32 site);

// Rounds (-1)^negative * significand * 2^exponent to a format, and returns its bits.
u64 kb_round(bool negative, u64 significand, int exponent, Format, Rounding, bool saturate);
u64 kb_narrow(double, Format, Rounding, bool saturate);
double kb_widen(u32 bits, Format);
float kb_directed_f32(Operation, Rounding, float, float, float);
double kb_directed_f64(Operation, Rounding, double, double, double);
// a[0] * b[0] + ... + c as a tensor core adds it, before the result is rounded.
double kb_tensor_dot(const double* a, const double* b, int count, double c, int least_exponent);
}

// A function's share of its thread's local memory.
struct Frame {
  Thread& thread;
  u32 previous, base;
  Frame(Thread& t, u32 site, u32 bytes, u32 alignment)
      : thread(t), base(kb_enter(t, site, bytes, alignment, &previous)) {}
  ~Frame() { kb_leave(thread, previous); }
};

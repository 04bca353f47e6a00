// The state of one launch, and the functions that the machine's files share.
//
// A launch has clusters, a cluster has blocks, a block has warps, and a warp has lanes. A launch
// without clusters is run as clusters of one block. Each lane is a fiber, and all fibers of a
// cluster run on one host thread, so only the state that clusters share needs a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "abi.hpp"
#include "fiber.hpp"
#include "happens_before.hpp"
#include "request.hpp"
#include "undefined_values.hpp"

struct Lane;
struct Cluster;
struct Launch;

// The addresses of one memory instruction, over the lanes of a warp.
struct WarpAccess {
  u32 lanes = 0;  // A mask of those that took part.
  u32 size = 0;
  u64 addresses[32];
};

// A warp's accesses at one site that have not yet been added to the counts.
struct PendingAccesses {
  u32 count_by_lane[32] = {};
  std::vector<WarpAccess> accesses;
};

// A row of a wgmma's A, or a column of its B.
struct KVector {
  bool is_zero;
  bool is_finite;
  bool has_all_ones;  // An element has every bit set.
  s16 exponents[32];  // Those by which a tensor core aligns the values.
  double values[32];

  KVector() {}  // Without this, std::vector would clear each one.
};

// A wgmma's B, which is read once and kept until all four warps have used it.
struct SharedOperand {
  std::vector<KVector> columns;
  u32 uses = 0;
};

struct WgmmaState {
  u32 issued;            // Instructions that this warp has issued.
  u32 committed_groups;  // Groups that it has committed.
  u32 awaited_groups;    // Groups that it has waited for.
  bool is_waiting;       // Its lane 0 waits for the other warps to commit a group.
  // Only the first warp of a warpgroup uses these two.
  std::vector<u32> async_ops;               // The id of each group's AsyncOp.
  std::map<u32, SharedOperand> b_operands;  // By the instruction's number in order of issue.
};

struct Warp {
  Lane* lanes;
  u32 lane_mask;      // The lanes that exist. A block's last warp may have fewer than 32.
  u32 live_mask;      // Those that have not exited.
  u32 waiting_mask;   // Those that wait at a warp instruction.
  u32 turn;           // Of the warps that can run, the one with the lowest turn runs first.
  u32 sync_time;      // When all live lanes last executed a warp instruction together.
  void* records[32];  // See WarpOperation.
  std::vector<PendingAccesses> pending_accesses;  // By key. See count_access.
  std::vector<u32> pending_keys;                  // Those that have any.
  WgmmaState wgmma;

  u32 lane_count() const { return __builtin_popcount(lane_mask); }
};

// The current phase of a block's barrier, or of a cluster's.
struct Barrier {
  u32 arrivals = 0;
  u32 votes = 0;  // How many threads brought a true predicate to bar.red.
  u32 expected = 0;
  bool is_for_whole_block = false;  // Its instructions give no thread count.
  std::vector<Lane*> waiters;
  std::vector<u32> arrival_times;
  const VectorClock* clock = nullptr;  // The join of the clocks of the threads that have arrived.
  VectorClock* fences = nullptr;       // See merge_fence. `clock` does not have it yet.
};

struct Mbarrier {
  u32 id;  // Unique within the cluster, even when an address is initialised again.
  s32 expected;
  s32 pending;
  s32 tx_bytes = 0;
  u32 phase = 0;
  Arrivals arrivals;
  const VectorClock* clock = nullptr;            // The join of all arrivals so far.
  const VectorClock* completed_clock = nullptr;  // The same, when the last phase completed.
  // The last waiter's clock before and after its wait, which the next waiter can often reuse.
  const VectorClock* clock_before_wait = nullptr;
  const VectorClock* clock_after_wait = nullptr;
  std::vector<Lane*> waiters;
};

struct Block {
  Lane* lanes;
  u32 geometry[geometry_registers][3];
  u32 rank;  // Within its cluster.
  u32 first_thread;
  u32 threads;
  u32 live_threads;
  u32 sync_time;          // When all of its threads last waited at a barrier together.
  u32 device_fence_time;  // When a fence of one of its threads last emptied its SM's L1 cache.
  u32 matrix_origins[2];  // The last undefined input of a matrix move, and of a matrix product.
  Barrier barriers[16];
  std::vector<u8> shared;
  std::unique_ptr<ShadowCell[]> shadow;
  // The last access to `shared` by another block. It is cleared when one of this block's threads
  // exits and is ordered after it, which proves that the block outlives the access.
  Epoch remote_access;
  u32 remote_access_site;
};

// A cp.async that has not been waited for.
struct AsyncCopy {
  u64 to;
  u32 site;
  u32 size;
  u32 group;
  u8 data[16];
};

// A bulk copy to global memory that has not been waited for.
struct BulkStore {
  u32 site;
  u32 group;
  u32 async_op;              // It reads the source. This is 0 once that has been waited for.
  std::vector<u64> targets;  // The address of each 16 bytes that it writes.
};

enum class LaneState : u8 {
  running,
  at_barrier,
  at_mbarrier,
  at_warp_sync,
  at_cluster_barrier,
  at_active_mask,
  exited,
};

// One CUDA thread.
struct Lane : Thread {
  Cluster* cluster;
  Block* block;
  Warp* warp;
  Fiber* fiber;
  u32 index;  // Within its cluster.
  u32 site;   // Where it last waited.
  LaneState state;
  u32 local_top;  // The bytes of local memory in use.

  const VectorClock* clock;
  const VectorClock* cluster_barrier_clock;  // That of the last one that it waited at.
  TimeByReach fence_times;                   // When it last executed a fence that releases.
  // The last epochs that a search found to happen before this thread, and for which Reach. A copy
  // into a tile meets the same ones in every shadow cell, so there is room for a whole cell's.
  std::array<std::pair<u64, Reach>, ShadowCell::slot_count> proved_epochs;
  u64 recent_polls[2];  // Hashes of the address and the value of its last two strong reads.

  bool may_overlap;  // The launch ahead may still be running, as far as this thread knows.

  // The warp instruction that it is executing.
  u32 sync_mask;
  WarpOperation operation;
  bool needs_whole_warp;

  // Results that another lane leaves for it while it waits.
  u32 active_mask;
  u32 barrier_votes;
  u32 barrier_waiters;

  bool has_cluster_arrival;  // It has arrived at the cluster barrier, and has not waited since.
  u32 cluster_phase;         // The phase in which it arrived.

  u32 copy_groups;  // How many groups of each kind it has committed.
  u32 bulk_groups;
  std::vector<AsyncCopy> copies;
  std::vector<BulkStore> bulk_stores;

  // These are used only while undefined values are tracked.
  Carry carry;
  u32 matrix_unit;
  Taint* taints;  // These two are the arguments of kb_track_sums.
  const u32* sum_numbers;
  u8 undefined_in_row;  // A bit for each element of the row that it last read for ldmatrix.
  ByteTaints carried;   // What the current instruction has read, or is about to write.
  ByteTaints found;     // What the checks of the current access have found to be undefined.
};

// A thread of the host, which runs one cluster at a time.
struct HostThread {
  Context scheduler;  // A lane switches to this when it waits.
  FiberPool fibers;
  Lane* current_lane;
  std::vector<u64> basic_block_hits;
  std::vector<u8> branch_ways;
  std::vector<SearchStep> search_queue;
  u64 clock_register = 0;  // The value of %clock and %globaltimer.
};

struct Cluster {
  Launch* launch;
  HostThread* host;
  u32 id;    // Its index in the grid, plus 1.
  u32 time;  // Its logical clock.
  u32 started_threads;
  u32 live_threads;
  u32 polls;  // How often its lanes have polled in vain since it was last resumed.
  std::vector<Lane> lanes;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  std::vector<Lane*> start_order;
  std::vector<Lane*> woken;   // These run next, last in first out.
  std::deque<Lane*> yielded;  // These run when nothing else can.

  Barrier barrier;
  Arrivals barrier_arrivals;
  u32 barrier_phase;
  const VectorClock* barrier_clock;  // That of the last completed phase.

  std::map<u64, Mbarrier> mbarriers;  // By address.
  u32 last_mbarrier_id;
  u32 timeouts;  // How often try_wait has timed out since any mbarrier completed a phase.

  std::unique_ptr<ClockStore> clock_store;
  std::vector<Epoch> grid_waits;  // Each griddepcontrol.wait of its threads.
  u64 random_state;
  u32 random_words[32];  // What the latest speculative read was given.
  std::vector<AsyncOp> async_ops;

  // Ids count from 1, so that 0 means "none".
  AsyncOp& async_op(u32 op_id) { return async_ops[op_id - 1]; }
};

// What kind of instruction writes at a site.
enum class Writer : u8 { ordinary, cp_async, bulk_copy };

struct Launch : LaunchRequest {
  LaunchResult* result;
  u32 number;  // Within its run.
  u32 block_threads;
  u32 cluster_blocks;
  u32 cluster_count;
  std::vector<MemoryRange> ranges;      // What `buffers` and `shared_arrays` point to.
  std::deque<std::string> range_names;  // A later launch may describe an access of this one.
  std::vector<ShadowCell*> shadows;     // For each buffer. A read-only one has null.
  std::deque<LazyMemory> large_shadows;
  std::vector<std::unique_ptr<ShadowCell[]>> small_shadows;
  std::vector<u64> first_granules;  // The granule of each buffer's first cell, within its region.
  std::vector<const Launch*> launches_ahead;  // Those that may still run when this one starts.
  bool overlaps_caller = false;               // A kernel from before this call may still run too.
  std::atomic<bool> triggers_early{false};    // See kb_launch_dependents.
  std::vector<u8> is_shared_allocated;  // For each byte of a shared window: is it in an array?
  std::atomic<Writer> writers[1 << 16] = {};  // For each site that a ShadowCell can hold.

  u8 hollow_bytes[128];  // What an access to a hollow buffer touches.

  std::atomic<u32> next_cluster{0};
  std::atomic<u32> resident_clusters{0};
  std::atomic<u32> busy_hosts{0};
  std::atomic<bool> is_aborted{false};
  std::atomic<double> last_progress;  // When a cluster last ended, in seconds.

  // Strong accesses hold this mutex, and it guards the members below.
  std::recursive_mutex mutex;
  std::unordered_map<u64, ReleaseLog> release_logs;
  std::unordered_map<u32, std::vector<ReleaseTime>> release_times;  // By cluster.
  std::atomic<u64> release_count{0};
  u64 search_count = 0;
  std::vector<std::unique_ptr<ClockStore>> retired_clock_stores;
  std::unordered_map<u32, const ClockStore*> published_clock_stores;  // By cluster.
};

// The launches of one run, in order.
struct History {
  std::vector<std::unique_ptr<Launch>> launches;
  Tracker tracker;
  std::string printed;
};

// Returns the shadow cell of a granule, which is counted from the start of the buffer's region.
inline ShadowCell& buffer_cell(const Launch& launch, u64 buffer_index, u64 granule) {
  return launch.shadows[buffer_index][granule - launch.first_granules[buffer_index]];
}

inline double now_in_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Thrown to unwind a lane's fiber, once the launch's result has been recorded.
struct LaunchAborted {};

inline Lane& lane_of(Thread& thread) { return static_cast<Lane&>(thread); }

// Returns the epoch of a plain access by the lane, or of a wait or a fence, which count as reads.
inline Epoch weak_epoch(const Lane& lane, u32 time, bool is_write = false) {
  return make_epoch(lane.cluster->id, lane.index, weak, is_write, time);
}

// This is SplitMix64.
inline u64 next_random(u64& state) {
  u64 bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

inline u64 region_of(u64 address) { return address >> region_shift; }
inline u64 offset_in_region(u64 address) { return address & ((1ull << region_shift) - 1); }
// These two split an address in the shared region.
inline u64 block_rank_of(u64 address) { return offset_in_region(address) >> window_shift; }
inline u64 offset_in_window(u64 address) { return address & ((1ull << window_shift) - 1); }

// TMA and WGMMA permute the 16-byte chunks of a swizzled row by the address bits above them.
inline u64 swizzled(u64 address, u32 swizzle_bytes) {
  if (!swizzle_bytes) return address;
  return address ^ ((address >> 3) & (swizzle_bytes - 16));
}

enum AccessKind : u32 { reads = 1, writes = 2 };

// One access to memory.
struct Access {
  Lane& lane;
  u32 site;
  u64 address;
  u32 size;
  u32 order;
  u32 kind;                // An atomic has reads | writes.
  bool is_counted = true;  // It is part of a warp's access, for sectors and bank conflicts.
  u32 async_op = 0;        // The AsyncOp that makes it, or in_flight until complete_write.
  bool is_in_async_proxy = false;
  bool uses_mbarrier = false;  // It arrives at one, or waits for one.
  // The address and size of the granule, or of the bytes, that are being checked.
  mutable u64 part = 0;
  mutable u32 part_size = 0;

  u64 region() const { return region_of(address); }
  u64 offset() const { return offset_in_region(address); }
  // `granule` is counted from the start of the buffer's region, or of the shared window.
  void check_granule(u64 granule, u32 shift) const {
    const u64 start = region() == shared_region ? offset_in_window(address) : offset();
    part = address - start + (granule << shift);
    part_size = 1 << shift;
  }
};

// Describes an access that the hardware makes for a lane, such as TMA's or an mbarrier's.
inline Access hardware_access(Lane& lane, u32 site, u64 address, u32 size, AccessKind kind,
                              u32 async_op = 0) {
  return {lane, site, address, size, weak, kind, /*is_counted=*/false, async_op};
}

// Describes an access by a bulk copy or a wgmma.
inline Access async_proxy_access(Lane& lane, u32 site, u64 address, u32 size, u32 kind,
                                 u32 async_op, u32 order = weak) {
  return {lane,
          site,
          address,
          size,
          order,
          kind,
          /*is_counted=*/false,
          async_op,
          /*is_in_async_proxy=*/true};
}

// memory.cpp

// Checks an access, stores `value` if there is one, and returns where the bytes are on the host.
// The address must be a multiple of `alignment`, or of the size if that is 0.
u8* check_access(const Access&, const void* value = nullptr, u32 alignment = 0);
// Marks a write that was in flight as done now, or as done when `async_op` is if that is not 0.
void complete_write(Lane&, u64 address, u32 size, u32 async_op);

// races.cpp

Epoch epoch_of(const Access&);
// Faults if the access races with one that the cell remembers, and then records it there.
// `is_silent` says that it stores the value that is there already.
void check_and_record(const Access&, ShadowCell&, Epoch, bool is_silent);

// Records a read of shared memory in its first cells, for as long as those plainly have nothing to
// report. Returns how many that is.
u32 record_plain_reads(const Access&, ShadowCell* cells, u32 count, Epoch);

// Reports an access that is not ordered after another, or whose value may be stale.
void report_race(const Access&, Finding, const std::string& why, u32 other_site);

// undefined_values.cpp

// Makes the part of the read that is being checked undefined. `why` is as for `access_fault`.
void report_undefined_read(const Access&, Finding, std::string_view why, u32 other_site = no_site);
// Notes that a write races with an earlier read, whose value may never have been used.
void report_earlier_read(const Access& write, Epoch read, u32 read_site, const std::string& why);
// Returns whether an earlier try of this run found that the part of the read races.
bool taint_if_known_to_race(const Access&);
// Moves the taints of an access that has been checked. Returns the bytes that it should read.
u8* track_access(const Access&, const void* value, u8* data);
// WGMMA marks an undefined f32 sum as all ones. These turn taints into marks, and marks into
// taints.
void mark_undefined_sums(Lane&, u32* sums, u32 count);
void taint_marked_sums(Lane&, const u32* sums, u32 count);

// proxies.cpp

void note_writer(Lane&, u32 site, Writer);
// Checks an access in the async proxy against the cell's writes, before it is recorded there.
void check_proxy_fence(const Access&, const ShadowCell&);

// printf.cpp

std::string read_string(Thread&, u32 site, u64 address);

// overlap.cpp

// Sets the launch's `launches_ahead` and `overlaps_caller`.
void find_launches_ahead(Launch&);
// These check an access by a lane that `may_overlap`.
void check_overlap(const Access&, u64 buffer_index);
void check_overlap_with_caller(const Access&);
// Returns random bytes if the lane reads before its wait, and otherwise null.
u8* speculative_bytes(const Access&);

// history.cpp

Epoch latest_write(const ShadowCell&);

// happens_before.cpp

// Advances the logical clock of the lane's cluster, and returns the new time.
u32 tick(Lane&);
// Returns a clock that covers what either covers. A null clock covers nothing.
const VectorClock* join(Cluster&, const VectorClock*, const VectorClock*);
const VectorClock* after_barrier(Cluster&, const VectorClock* parent, u32 first_thread,
                                 std::vector<u32> times);
// A relaxed arrival releases only what the lane's fences have.
void add_arrival(Arrivals&, Lane&, bool is_relaxed);
// The last two arguments are for a phase of an mbarrier.
const VectorClock* after_arrivals(Cluster&, const VectorClock* parent, Arrivals, u32 mbarrier = 0,
                                  u32 completed_phases = 0);
// All threads of a block often execute a fence just before a barrier. To keep searches short, this
// adds the lane's to one node for all of them. It returns false if the lane's clock does not fit.
bool merge_fence(Lane&, VectorClock*& merged);
// Returns a clock that covers all that the lane is ordered after now, and has no other effect.
const VectorClock* snapshot_clock(Lane&);
// Returns the new operation's id.
u32 start_async_op(Lane&, const AsyncOp&);
// Records that the operation is complete before all that the lane does from now on.
void record_wait(Lane&, u32 async_op);
// These are called for each strong write, and for each strong read with the write that it reads.
void publish(const Access&);
void observe(const Access&, Epoch write);

// clock_search.cpp

// In a search that is given a Reach, a fence counts only if it reaches at least as far.
constexpr Reach any_fence = Reach::mbarrier_init;

bool clock_covers(Lane&, Epoch, Reach);
// Asks the same of another clock than the lane's, and lets a relaxed read stand for an acquire.
bool is_covered_by(const VectorClock&, Epoch, Lane&);
// Returns whether the lane is ordered after a strong read that got the value of this write.
bool has_observed(Lane&, Epoch write, u64 address);
UnacquiredOrder find_unacquired_order(Lane&, Epoch, Reach);

// These take a thread of the same cluster. Looking at its own Lane would often miss the cache.
inline bool is_in_block(const Block& block, u32 thread) {
  return thread - block.first_thread < block.threads;
}
// The thread must be in the lane's block.
inline bool is_in_warp_of(const Lane& lane, u32 thread) {
  return thread - (lane.index - lane.laneid) < 32;
}

// Tries the cheap proofs that an access happens before all that `lane` does from now on: program
// order, and the last synchronisation of its whole block or its whole warp.
inline bool trivially_happens_before(Epoch epoch, const Lane& lane) {
  if (epoch.cluster != lane.cluster->id || epoch.time == in_flight || epoch.order == async_order)
    return false;
  if (epoch.thread == lane.index) return true;
  if (!is_in_block(*lane.block, epoch.thread)) return false;
  return epoch.time < lane.block->sync_time ||
         (is_in_warp_of(lane, epoch.thread) && epoch.time < lane.warp->sync_time);
}

inline bool happens_before(Epoch epoch, Lane& lane, Reach reach) {
  return trivially_happens_before(epoch, lane) || clock_covers(lane, epoch, reach);
}

// Returns the narrowest fence that can order an earlier access before this one, at its address.
inline Reach needed_reach(const Access& access, Epoch earlier) {
  if (access.region() != shared_region) return Reach::all_memory;
  if (access.uses_mbarrier) return Reach::mbarrier_init;
  const Block& owner = access.lane.cluster->blocks[block_rank_of(access.address)];
  return is_in_block(owner, earlier.thread) ? Reach::own_shared : Reach::cluster_shared;
}

inline bool happens_before(Epoch epoch, const Access& access) {
  Lane& lane = access.lane;
  return trivially_happens_before(epoch, lane) ||
         clock_covers(lane, epoch, needed_reach(access, epoch));
}

// mbarrier.cpp

// Starts an AsyncOp that completes with the mbarrier's current phase, and returns its id.
u32 start_async_op_on_mbarrier(Lane&, u32 site, u64 address, const char* description);
void complete_tx(Lane&, u32 site, u64 address, u32 bytes);
// Lets every try_wait time out. Returns false if no lane is suspended in one.
bool time_out_waits(Cluster&);

// async_copies.cpp

void check_copies_at_exit(Lane&);

// faults.cpp

// Fills one of a LaunchResult's texts, which must be all zeros, with as much as fits.
template <size_t Size>
void set_text(char (&to)[Size], const std::string& text) {
  text.copy(to, Size - 1);
}

std::string format_text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string describe_thread(const Launch&, u32 cluster_id, u32 thread);
std::string describe_thread(const Lane&);
[[noreturn]] void abort_launch(Launch&, LaunchStatus, u32 site, const std::string& message,
                               u32 other_site = no_site, Finding = Finding::none);
// Aborts the launch as `abort_launch` does, but returns.
void note_out_of_memory(Launch&);
// `what` continues a sentence whose subject is the thread.
[[noreturn]] void fault(Lane&, u32 site, const std::string& what, u32 other_site = no_site);
// `why` continues a sentence such as "thread ... reads 4 byte(s) at element 3 of `x`, ".
[[noreturn]] void access_fault(const Access&, const std::string& why, u32 other_site = no_site);
// These two are `access_fault` with a status of their own.
[[noreturn]] void out_of_bounds(const Access&);
[[noreturn]] void misaligned(const Access&, const std::string& rule);
std::string describe_address(const Launch&, u64 address);
// Returns "reads 4 byte(s) at element 3 of `x`, ", or the like.
std::string describe_access(const Access&);
std::string describe_access(const Launch&, u32 kind, u32 size, u64 address);
// Returns whether the recipe waives the finding at either site, and notes that waiver as used.
bool is_waived(Launch&, Finding, u32 site, u32 other_site = no_site);
// These two are `fault` and `access_fault` for what a recipe can waive. They return if it does.
void report(Lane&, Finding, u32 site, const std::string& what, u32 other_site = no_site);
void report(const Access&, Finding, const std::string& why, u32 other_site = no_site);
// Reports what CUDA leaves undefined but the hardware lets pass, once for each site.
void warn(Lane&, Finding, u32 site, const std::string& what, u32 other_site = no_site);
[[noreturn]] void report_deadlock(Cluster&);

// scheduler.cpp

// Runs clusters of the launch until none is left to start.
void run_host_thread(Launch&, HostThread&);
// Suspends the lane until `wake` is called for it.
void suspend(Lane&, u32 site, LaneState);
void wake(Lane&);
// Wakes the lanes, and empties the list.
void wake_all(std::vector<Lane*>&);
// Lets the other lanes run. `is_polling` says that this one is only waiting for them.
void yield(Lane&, u32 site, bool is_polling);
void compute_geometry(const Launch&, u64 cluster_index, u32 rank, u32 (*geometry)[3]);

// warp_sync.cpp and barriers.cpp. A lane that has exited no longer holds the others up.

void leave_warp_syncs(Lane&);
void leave_cluster_barrier(Lane&);
// Completes the block barriers that wait only for exited threads. Returns whether there was one.
bool release_abandoned_barriers(Cluster&);

// counts.cpp

constexpr u64 sector_bytes = 32;

void count_access(Lane&, u32 site, u64 address, u32 size);
void flush_counts(Launch&, Warp&);

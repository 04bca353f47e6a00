// The state of one launch: clusters of blocks of warps of lanes, and who has seen what.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "abi.hpp"
#include "fiber.hpp"

// The next four structures are filled in by native.py.

struct Span {  // a buffer, a variable, or one array in shared memory
  const char* name;
  u8* data;
  u8* written;  // a flag for each byte; null if all are defined
  u64 start;    // within its region
  u64 size;
  u32 element_size;
  u32 read_only;  // 1 for an input, 2 for constant memory
};

struct Tally {  // for one site
  u64 global_requests, global_bytes, sectors, ideal_sectors, shared_requests, bank_conflicts,
      barriers;
};

struct Request {
  Kernel kernel;
  const u8* params;
  const Span* buffers;
  const Span* shared;
  u64* hits;
  const u32* weights;      // the instructions in each run
  Tally* tallies;          // null unless counting
  u64 instruction_budget;  // 0 for none
  u64 workspace;           // of a cooperative launch
  double time_limit;
  u32 grid[3], block[3], cluster[3];
  u32 param_bytes, buffer_count, shared_count, run_count, dynamic_bytes;
  u32 global_granule, shared_granule;  // log2 of the smallest write, which is all that races need
  u32 workers, sms, resident_clusters;
};

enum class Ending : u32 { done, fault, unsupported, over_budget, too_large, time_limit };
constexpr u32 no_site = ~0u;

struct Outcome {
  Ending ending;
  u32 site, other_site;
  char message[1024];
};

// Who made an access, and when by the cluster's clock.
struct Stamp {
  u64 cluster : 24;  // counted from 1, so that zeros mean "nobody"
  u64 thread : 13;   // within the cluster
  u64 order : 2;
  u64 writes : 1;
  u64 time : 24;
};
constexpr u32 in_flight = (1 << 24) - 1;  // the time of a copy that has not been waited for
constexpr u32 by_errand = 2;  // the order of an access whose `time` is the number of an Errand

// Work on shared memory that a thread starts, and that is over only for those who wait for it.
struct Errand {
  const char* what;
  u32 mbarrier = 0, phase = 0;  // it ends with this phase, or...
  Stamp witnesses[4] = {};      // ...before any of these
};

// The history of a granule of memory: its last plain write, and two other accesses since.
struct Cell {
  Stamp stamps[3];
  u16 sites[3];
  std::atomic<bool> busy;
};

struct Lane;
struct Cluster;
struct Channel;
struct Fences;

// A link in a graph of what happened before. It is never changed once others can see it.
struct Knowledge {
  const Knowledge* parents[2] = {};
  const Channel* channel = nullptr;  // the first `count` releases at an address, or...
  u32 count = 0;
  u32 cluster = 0, first = 0;  // ...the times at which threads from `first` reached a barrier
  std::vector<u32> times;
  u32 mbarrier = 0;  // with `times`: the first `count` phases of this one have ended
};

struct Fence {
  u32 thread, time, warp_time, block_time;
  bool is_wide;  // visible to other clusters
  const Knowledge* known;
};

struct Fences {  // of one cluster, in order
  u32 cluster;
  std::deque<Fence> list;
  std::deque<Knowledge> links;  // the cluster's own, kept here once a fence may refer to them
};

struct Channel {  // the releases at one address: each is a prefix of a cluster's fences
  struct Release {
    const Fences* fences;
    u32 count;
  };
  std::vector<Release> releases;
  std::unordered_map<u32, std::vector<u32>> by_cluster;
};

struct WarpAccess {  // one instruction's accesses by the lanes of a warp
  u32 lanes = 0, size = 0;
  u64 addresses[32];
};

struct SiteAccesses {
  u32 made[32] = {};
  std::vector<WarpAccess> list;
};

struct Line {  // a row of WGMMA's A, or a column of its B
  double values[32];
  bool is_zero, is_finite;
};

struct Warp {
  Lane* lanes;
  u32 all, live, waiting;
  u32 time;  // of the last meeting of all its lanes
  void* records[32];
  std::unordered_map<u32, SiteAccesses> accesses;
  u32 wgmma_issued, wgmma_groups, wgmma_awaited;
  // The first warp of a warpgroup has each group's errand, and each B until all four have used it.
  std::vector<u32> wgmma_errands;
  std::map<u32, std::pair<std::vector<Line>, u32>> wgmma_operands;
  bool awaits_warpgroup;
};

struct Barrier {
  u32 arrivals = 0, votes = 0, expected = 0;
  std::vector<Lane*> waiters;
  std::vector<u32> times;
  const Knowledge* known = nullptr;
};

struct Mbarrier {
  u32 id;
  s32 expected, pending, bytes = 0;
  u32 phase = 0;
  std::vector<u32> times;
  const Knowledge *gathered = nullptr, *ended = nullptr;  // in this phase, and in the last
  const Knowledge *last_brought = nullptr, *last_joined = nullptr;
  std::vector<Lane*> parked;
};

struct Block {
  Lane* lanes;
  u32 place[7][3];
  u32 rank, live;
  u32 time;  // of the last barrier of all its threads
  Barrier barriers[16];
  std::vector<u8> shared;
  std::unique_ptr<Cell[]> cells;
  Stamp visitor;  // the last access by another block, until this one is known to outlast it
  u32 visitor_site;
};

struct Copy {
  u64 to;
  u32 site, size, group;
  u8 data[16];
};

struct BulkStore {
  u32 site, group, errand;  // the errand is 0 once the source has been read
  std::vector<u64> targets;
};

enum class Status : u8 {
  running,
  at_barrier,
  at_mbarrier,
  at_meeting,
  at_cluster,
  converging,
  exited
};

struct Lane : Thread {
  Cluster* cluster;
  Block* block;
  Warp* warp;
  Fiber* fiber;
  const Knowledge *known, *last_cluster_barrier;
  u64 proved[2];  // the stamps that a search last found to be before it
  u32 number;     // within the cluster
  u32 site;       // where it last waited
  Status status;
  bool needs_whole_warp;
  bool has_arrived;  // at the cluster's barrier, and has not waited since
  u32 mask, answer[2];
  Combine combine;
  u32 cluster_phase, fence_time, local_top, copy_groups, bulk_groups;
  u64 polled[2];
  std::vector<Copy> copies;
  std::vector<BulkStore> bulk_stores;
};

struct Launch;
struct Worker;

struct Cluster {
  Launch* launch;
  Worker* worker;
  u32 id, clock, started, live, polls;
  std::vector<Lane> lanes;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  std::vector<Lane*> woken;   // run next, last in first out
  std::deque<Lane*> yielded;  // run when nothing else can
  Barrier barrier;
  u32 phase;
  const Knowledge* phase_known;
  std::unique_ptr<Fences> fences;
  std::map<u64, Mbarrier> mbarriers;
  std::vector<Errand> errands;  // numbered from 1
  u32 mbarrier_count, time_outs;
  u32 proxy_time;  // of the last fence.proxy.async
};

struct Worker {
  Context context;
  FiberPool fibers;
  Lane* current;
  std::vector<u64> hits;
  u64 ticks = 0;
};

struct Launch : Request {
  Outcome* outcome;
  u32 block_threads, cluster_blocks, cluster_count;
  std::vector<Cell*> cells;      // for each buffer; null if it is read-only
  std::vector<u8> shared_owner;  // for each byte of shared memory: 1 if it belongs to an array
  std::atomic<u32> next_cluster{0}, resident{0}, busy_workers{0};
  std::atomic<bool> stopped{false};
  std::atomic<double> last_progress;
  std::recursive_mutex mutex;  // held for strong accesses, and for all of the following
  std::unordered_map<u64, Channel> channels;
  std::vector<std::unique_ptr<Fences>> retired;
};

struct Stop {};  // unwinds a lane's fiber once the outcome is recorded

inline Lane& lane_of(Thread& thread) { return static_cast<Lane&>(thread); }

// TMA and WGMMA permute the 16-byte pieces of a swizzled row by the bits of the address above them.
inline u64 swizzled(u64 address, u32 span) {
  return span ? address ^ (address >> 3 & (span - 16)) : address;
}

enum Kind : u32 { reads = 1, writes = 2 };

struct Access {
  Lane& lane;
  u32 site;
  u64 address;
  u32 size, order, kind;
  bool is_counted = true;  // as part of a warp's access
  u32 errand = 0;          // or in_flight, for one that `restamp` will settle

  u64 region() const { return address >> region_shift; }
  u64 offset() const { return address & ((1ull << region_shift) - 1); }
  const char* verb() const {
    return kind == reads ? "reads" : kind == writes ? "writes" : "updates";
  }
};

// memory.cpp
[[noreturn]] void refuse(const Access&, const std::string& why, u32 other_site = no_site);
// Checks an access, stores `value` if there is one, and returns where the bytes are.
u8* perform(const Access&, const void* value = nullptr, u32 alignment = 0);
// A write that was in flight has happened now, or else will have when `errand` ends.
void restamp(Lane&, u64 address, u32 size, u32 errand);

// mbarrier.cpp
u32 errand_at(Lane&, u32 site, u64 mbarrier, const char* what);
void deliver(Lane&, u32 site, u64 mbarrier, u32 bytes);
bool time_out_waits(Cluster&);

// copies.cpp
void end_copies(Lane&);

// faults.cpp
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string describe_thread(const Launch&, u32 cluster, u32 thread);
[[noreturn]] void stop(Launch&, Ending, u32 site, const std::string& message,
                       u32 other_site = no_site);
[[noreturn]] void fault(Lane&, u32 site, const std::string& what, u32 other_site = no_site);

// order.cpp
u32 tick(Lane&);
const Knowledge* join(Cluster&, const Knowledge*, const Knowledge*);
const Knowledge* link_times(Cluster&, const Knowledge* before, u32 first, std::vector<u32> times);
const Knowledge* link_phase(Cluster&, const Knowledge* before, u32 mbarrier, u32 phases,
                            std::vector<u32> times);
u32 new_errand(Lane&, const Errand&);
void witness(Lane&, u32 errand);
bool is_known(Lane&, Stamp);
void release(Lane&, u64 key);
void acquire(Lane&, u64 key);

// Whether the access came before all that `lane` does from now on, by the cheapest proofs.
inline bool is_plainly_before(const Lane& lane, Stamp stamp) {
  if (stamp.cluster != lane.cluster->id || stamp.time == in_flight || stamp.order == by_errand)
    return false;
  if (stamp.thread == lane.number) return true;
  const Lane& other = lane.cluster->lanes[stamp.thread];
  return other.block == lane.block && (stamp.time < lane.block->time ||
                                       (other.warp == lane.warp && stamp.time < lane.warp->time));
}
inline bool is_before(Lane& lane, Stamp stamp) {
  return is_plainly_before(lane, stamp) || is_known(lane, stamp);
}

// scheduler.cpp
void wait(Lane&, u32 site, Status);
void wake(Lane&);
void yield(Lane&, u32 site, bool is_polling);
void place_block(const Launch&, u32 cluster, u32 rank, u32 (*place)[3]);

// sync.cpp
void leave_meetings(Lane&);
[[noreturn]] void report_deadlock(Cluster&);

// counts.cpp
void count_access(Lane&, u32 site, u64 address, u32 size);
void settle_counts(Launch&, Warp&);

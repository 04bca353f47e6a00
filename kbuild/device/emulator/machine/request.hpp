// The interface between Python and the machine. abi.py declares the same structures for ctypes.
#pragma once

#include "abi.hpp"

enum class Protection : u32 { writable, input, constant };

// In `written`, this marks a byte between the elements of a strided buffer.
constexpr u8 gap_flag = 2;

// A buffer, a variable, or one array in shared memory.
struct MemoryRange {
  const char* name;  // As a fault's message shows it.
  u8* data;          // Null for shared memory, which each block has its own copy of, or if hollow.
  u8* written;       // A flag for each byte that has been written, or null if all are defined.
  u64* reach;        // The end of the furthest access, or null. It needs a single host thread.
  u64 start;         // The offset within its region, or within a block's shared window.
  u64 size;
  u32 element_size;
  Protection protection;
  u32 is_hollow;       // It has no memory: loads give zeros, and stores are dropped.
  u32 is_output;       // No undefined value may be stored in it.
  u32 is_speculative;  // The launch may read it before its griddepcontrol.wait.
};

// What a counting launch measures for one site.
struct SiteCounts {
  u64 global_requests;
  u64 global_bytes;
  u64 sectors;
  u64 ideal_sectors;
  u64 shared_requests;
  u64 bank_conflicts;
  u64 barriers;
};

// The kinds of finding that a recipe can waive, in the order of FINDINGS in recipe/waivers.py.
enum class Finding : u32 {
  race,
  undefined_value,
  barrier,
  warp_mask,
  proxy,
  non_coherent_load,
  none
};

// Each field has one bit for each kind of Finding.
struct SiteFindings {
  u8 waived;        // The recipe waives these here.
  u8 used_waivers;  // The machine sets these two.
  u8 warned;
};

enum class LaunchStatus : u32 {
  done,
  fault,
  unsupported,
  over_budget,
  too_large,
  time_limit,
  needs_tracking,
  // These are faults too, of kinds that Python tells apart.
  wrapped_offset,
  misaligned,
  null_pointer,
  partial_warp,
};
constexpr u32 no_site = ~0u;

// Why a launch stopped, or a warning.
struct LaunchResult {
  LaunchStatus status;
  u32 site;
  u32 other_site;  // The second instruction that a fault involves, such as a race's other access.
  char message[1024];
  Finding finding = Finding::none;
  // If an undefined value is used, the fields above say where it came from, and these where it
  // went.
  u32 origin_launch = 0;
  u32 use_site = no_site;
  char use[512] = {};
};

// What a launch may start before the end of, by programmatic dependent launch.
enum class Overlap : u32 {
  nothing,
  same_call,  // The launch ahead of it in the same call.
  stream,     // Whatever is ahead of it on the stream, which may be the caller's kernel.
};

struct History;

struct LaunchRequest {
  History* history;
  Kernel kernel;
  const u8* params;
  const MemoryRange* buffers;
  const MemoryRange* shared_arrays;
  u64* basic_block_hits;         // Receives how often each basic block was executed.
  const u32* basic_block_sizes;  // The number of instructions in each.
  u8* branch_ways;               // Receives Thread::branch_ways.
  SiteFindings* site_findings;
  void (*warn)(const LaunchResult*);
  SiteCounts* site_counts;  // Null unless the launch counts.
  u64 instruction_budget;   // 0 means no limit.
  u64 workspace;            // The address of a cooperative launch's grid barrier.
  u64 order_seed;  // It decides the order of blocks and warps. With 0, they run in ascending order.
  u64 only_cluster;   // If this is not 0, only the cluster with this number runs, counted from 1.
  double time_limit;  // The most seconds that may pass with no cluster ending.
  u32 grid[3];
  u32 block[3];
  u32 cluster[3];
  u32 param_bytes;
  u32 buffer_count;
  u32 shared_array_count;
  u32 basic_block_count;
  u32 branch_way_count;
  u32 dynamic_shared_bytes;
  // Races are tracked for each granule of memory, which is as large as the kernel's smallest
  // write. These are the base-2 logarithms of the granules' sizes.
  u32 global_granule_shift;
  u32 shared_granule_shift;
  u32 host_threads;
  u32 sms;
  u32 max_resident_clusters;
  u32 tracks_values;  // The kernel was translated to track undefined values.
  u32 defers_races;   // The run may be made again, so a write need not fault on an earlier read.
  Overlap overlaps;
  u32 keeps_shadows;  // The history keeps its shadow memory, for the next launch or kb_find_writer.
};

extern "C" {
History* kb_new_history();
void kb_delete_history(History*);
// If the launches have found new racing reads, forgets all but those, and returns true.
bool kb_rewind_history(History*);
const char* kb_printed(const History*);
void kb_launch(const LaunchRequest*, LaunchResult*);
// Returns the number of the last launch that wrote to an address, or -1. `result` receives the
// site, and the thread as its message.
s32 kb_find_writer(const History*, u64 address, LaunchResult* result);
}

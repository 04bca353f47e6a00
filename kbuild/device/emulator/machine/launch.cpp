// Sets a launch up, spreads it over host threads, and frees what later launches will not need.
#include <malloc.h>

#include <algorithm>
#include <thread>

#include "machine.hpp"

namespace {

constexpr u32 min_lanes_per_host_thread = 4096;  // Fewer are not worth starting a thread for.
constexpr u64 min_lazy_bytes = 8 << 20;

// The request's own ranges last only as long as the call.
void copy_ranges(Launch& launch) {
  std::vector<MemoryRange>& ranges = launch.ranges;
  ranges.assign(launch.buffers, launch.buffers + launch.buffer_count);
  ranges.insert(ranges.end(), launch.shared_arrays,
                launch.shared_arrays + launch.shared_array_count);
  for (MemoryRange& range : ranges)
    range.name = launch.range_names.emplace_back(range.name).c_str();
  launch.buffers = ranges.data();
  launch.shared_arrays = ranges.data() + launch.buffer_count;
}

void compute_sizes(Launch& launch) {
  launch.block_threads = launch.block[0] * launch.block[1] * launch.block[2];
  launch.cluster_blocks = launch.cluster[0] * launch.cluster[1] * launch.cluster[2];
  const u64 blocks = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  const u64 clusters = launch.only_cluster ? 1 : blocks / launch.cluster_blocks;
  // These two limits are those of an Epoch's fields.
  if (clusters >= (1 << 24))
    abort_launch(launch, LaunchStatus::too_large, no_site, "the grid has over 16 million blocks");
  if (launch.cluster_blocks > 8)
    abort_launch(launch, LaunchStatus::too_large, no_site, "a cluster has over 8 blocks");
  launch.cluster_count = clusters;
  const u64 lanes = clusters * launch.cluster_blocks * launch.block_threads;
  launch.host_threads =
      std::min<u64>({launch.host_threads, clusters, 1 + lanes / min_lanes_per_host_thread});
}

// Clearing used memory costs far less than faulting in new pages, unless those are huge.
ShadowCell* new_shadow(Launch& launch, u64 granules) {
  if (granules * sizeof(ShadowCell) < min_lazy_bytes)
    return launch.small_shadows.emplace_back(std::make_unique<ShadowCell[]>(granules)).get();
  LazyMemory& shadow = launch.large_shadows.emplace_back(granules * sizeof(ShadowCell));
  madvise(shadow.data, shadow.size, MADV_HUGEPAGE);
  return reinterpret_cast<ShadowCell*>(shadow.data);
}

#ifdef __GLIBC__
// Each launch frees megabytes that the next one needs again. By default malloc would return them to
// the system, and a small case would spend much of its time in page faults.
__attribute__((constructor)) void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 2 * min_lazy_bytes);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
}
#endif

void run_launch(Launch& launch) {
  copy_ranges(launch);
  compute_sizes(launch);
  launch.last_progress = now_in_seconds();

  for (u32 i = 0; i < launch.shared_array_count; ++i) {  // They are in order of address.
    const MemoryRange& array = launch.shared_arrays[i];
    launch.is_shared_allocated.resize(array.start, false);
    launch.is_shared_allocated.resize(array.start + array.size, true);
  }

  for (u32 i = 0; i < launch.buffer_count; ++i) {
    const MemoryRange& buffer = launch.buffers[i];
    launch.first_granules.push_back(buffer.start >> launch.global_granule_shift);
    if (buffer.protection != Protection::writable || buffer.is_hollow) {
      launch.shadows.push_back(nullptr);
      continue;
    }
    launch.shadows.push_back(new_shadow(launch, (buffer.size >> launch.global_granule_shift) + 2));
  }

  static std::deque<HostThread> hosts;  // They keep their fibers between launches.
  while (hosts.size() < launch.host_threads) hosts.emplace_back();
  std::vector<std::thread> threads;
  for (u32 i = 1; i < launch.host_threads; ++i)
    threads.emplace_back(run_host_thread, std::ref(launch), std::ref(hosts[i]));
  run_host_thread(launch, hosts[0]);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void kb_launch(const LaunchRequest* request, LaunchResult* result) {
  auto& launches = request->history->launches;
  Launch& launch = *launches.emplace_back(std::make_unique<Launch>());
  static_cast<LaunchRequest&>(launch) = *request;
  launch.result = result;
  launch.number = launches.size() - 1;
  *result = {LaunchStatus::done, no_site, no_site, {}};
  find_launches_ahead(launch);
  try {
    run_launch(launch);
  } catch (const LaunchAborted&) {
    // The result says why.
  } catch (const std::exception&) {
    note_out_of_memory(launch);
  }
  launch.release_logs.clear();
  launch.published_clock_stores.clear();
  launch.retired_clock_stores.clear();
  if (launch.keeps_shadows) return;
  for (auto& each : launches) {
    each->shadows.clear();
    each->large_shadows.clear();
    each->small_shadows.clear();
  }
}

// Checks that TMA and WGMMA, which use the async proxy, are fenced from ordinary writes.
//
// PTX orders a write in the generic proxy before an access in the async one only if a
// fence.proxy.async for that state space is ordered after the write, and before the access. Any
// thread may execute it. The other direction needs none, since an async operation's completion
// includes a proxy fence.
#include <algorithm>

#include "machine.hpp"

namespace {

// A missing acquire or a fence of too little reach has its own report, so it does not also count as
// a missing proxy fence.
bool is_ordered_before(Epoch epoch, Lane& lane) {
  return happens_before(epoch, lane, any_fence) ||
         find_unacquired_order(lane, epoch, any_fence).exists;
}

// Looks among one cluster's fences for one that comes between the write and the lane.
bool has_fence_between(Epoch write, Lane& lane, u32 space, const ClockStore& store) {
  const std::deque<ProxyFence>& fences = store.proxy_fences;
  const auto first = std::partition_point(fences.begin(), fences.end(), [&](const auto& fence) {
    return fence.epoch.cluster == write.cluster && fence.epoch.time <= write.time;
  });
  // Most code has the writer execute the fence, and that needs no search.
  const auto own = std::find_if(first, fences.end(), [&](const ProxyFence& fence) {
    return fence.epoch.cluster == write.cluster && fence.epoch.thread == write.thread &&
           (fence.spaces & space);
  });
  if (own != fences.end() && is_ordered_before(own->epoch, lane)) return true;

  for (auto fence = first; fence != fences.end(); ++fence) {
    if (!(fence->spaces & space) || !is_ordered_before(fence->epoch, lane)) continue;
    if (!is_covered_by(*fence->clock, write, lane)) continue;
    lane.cluster->clock_store->last_used_fence = {&*fence, lane.index};
    return true;
  }
  return false;
}

bool is_fenced(Epoch write, Lane& lane, u32 space) {
  const ClockStore& own = *lane.cluster->clock_store;
  // One fence on the reader's side usually serves for a whole tile.
  const auto [last, reader] = own.last_used_fence;
  const bool is_known = last && reader == lane.index && (last->spaces & space);
  if (is_known && is_covered_by(*last->clock, write, lane)) return true;
  if (has_fence_between(write, lane, space, own)) return true;

  Launch& launch = *lane.cluster->launch;
  const std::lock_guard guard(launch.mutex);
  const auto& stores = launch.published_clock_stores;
  const auto writers = stores.find(write.cluster);
  if (writers == stores.end()) return false;
  if (has_fence_between(write, lane, space, *writers->second)) return true;
  return std::any_of(stores.begin(), stores.end(), [&](const auto& each) {
    return has_fence_between(write, lane, space, *each.second);
  });
}

void report_missing_fence(const Access& access, u32 write_site, Writer writer) {
  const std::string why = format_text(
      "with no fence.proxy.async since it was written: one that covers %s memory must be ordered "
      "after that write, and before this",
      access.region() == shared_region ? "shared" : "global");
  // A GPU does not reorder two writes, and CUTLASS has no such fence after a cp.async.
  if (access.kind == writes || writer == Writer::cp_async)
    warn(access.lane, Finding::proxy, access.site, describe_access(access) + why, write_site);
  else
    report(access, Finding::proxy, why, write_site);
}

}  // namespace

void note_writer(Lane& lane, u32 site, Writer writer) {
  lane.cluster->launch->writers[cell_site(site)].store(writer, std::memory_order_relaxed);
}

void check_proxy_fence(const Access& access, const ShadowCell& cell) {
  Lane& lane = access.lane;
  const u32 space = access.region() == shared_region ? shared_space : global_space;
  for (int slot = 0; slot < ShadowCell::slot_count; ++slot) {
    const Epoch write = cell.epochs[slot];
    if (!write.is_write || write.order == async_order || write.time == in_flight) continue;
    if (write.order & access.order & strong) continue;  // Both are atomics in the L2 cache.
    const u32 site = cell.sites[slot];
    const Writer writer = lane.cluster->launch->writers[site].load(std::memory_order_relaxed);
    if (writer == Writer::bulk_copy || is_fenced(write, lane, space)) continue;
    // If nothing orders the two accesses at all, the race check reports that.
    if (is_ordered_before(write, lane)) report_missing_fence(access, site, writer);
  }
}

void kb_proxy_fence(Thread& thread, u32 spaces) {
  Lane& lane = lane_of(thread);
  const VectorClock* clock = snapshot_clock(lane);
  const Epoch epoch = weak_epoch(lane, clock->time);
  const std::lock_guard guard(lane.cluster->launch->mutex);
  lane.cluster->clock_store->proxy_fences.push_back({epoch, spaces, clock});
}

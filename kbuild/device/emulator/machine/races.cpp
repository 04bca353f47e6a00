// The race check: compares an access with those in its shadow cell, and chooses which to keep.
#include <algorithm>

#include "machine.hpp"

namespace {

enum Distance { same_warp, same_block, same_cluster, other_cluster };

Distance distance(const Lane& lane, Epoch epoch) {
  if (epoch.cluster != lane.cluster->id) return other_cluster;
  if (!is_in_block(*lane.block, epoch.thread)) return same_cluster;
  return is_in_warp_of(lane, epoch.thread) ? same_warp : same_block;
}

// PTX calls two accesses morally strong if both are strong, and each one's scope includes the other
// thread. Such accesses do not race.
bool are_morally_strong(const Lane& lane, Epoch mine, Epoch other) {
  if (!(mine.order & other.order & strong)) return false;
  const Scope scope = std::min(scope_of(mine.order), scope_of(other.order));
  if (scope == Scope::device) return true;
  return distance(lane, other) <= (scope == Scope::block ? same_block : same_cluster);
}

std::string in_a_race_with(const Launch& launch, Epoch other) {
  return format_text("in a race with a %s by %s: ", other.is_write ? "write" : "read",
                     describe_thread(launch, other.cluster, other.thread).c_str());
}

std::string explain_race(const Access& access, Epoch other) {
  Cluster& cluster = *access.lane.cluster;
  if (other.time == in_flight) return "while a cp.async to it has not been waited for";
  if (other.order == async_order)
    return format_text("in a race with %s that %s it: no wait orders the two accesses",
                       cluster.async_op(other.time).description,
                       other.is_write ? "writes" : "reads");
  const std::string race = in_a_race_with(*cluster.launch, other);
  if (other.order & access.order & strong)
    return race + "the scope of one of them does not include the other thread";
  if (distance(access.lane, other) <= same_block)
    return race + "no barrier orders the two accesses";
  return race + "no fence and atomic orders the two accesses";
}

// Returns whether the lane's block has read from this access's cache line before `end_time`, and
// since a fence last emptied its L1 cache.
bool may_hit_stale_line(const Access& access, u32 end_time) {
  constexpr u64 line_bytes = 128;
  const Lane& lane = access.lane;
  const Launch& launch = *lane.cluster->launch;
  const u64 index = access.region() - first_buffer_region;
  const MemoryRange& buffer = launch.buffers[index];
  const u64 line = access.offset() / line_bytes * line_bytes;
  const u32 shift = launch.global_granule_shift;
  const u64 last = (std::min(line + line_bytes, buffer.start + buffer.size) - 1) >> shift;
  for (u64 granule = std::max(line, buffer.start) >> shift; granule <= last; ++granule) {
    for (const Epoch read : buffer_cell(launch, index, granule).epochs) {
      if (read.is_write || read.order != weak || distance(lane, read) > same_block) continue;
      if (lane.block->device_fence_time <= read.time && read.time < end_time) return true;
    }
  }
  return false;
}

// The other access was released, and a relaxed read saw that, but nothing acquired it. PTX calls
// this a race. On a GPU, only a load that its SM's L1 cache serves can go wrong.
void report_missing_acquire(const Access& access, Epoch other, u32 site, UnacquiredOrder order) {
  Lane& lane = access.lane;
  const bool uses_l1 = access.kind == reads && access.region() >= first_buffer_region &&
                       !(access.order & (strong | bypasses_l1)) &&
                       distance(lane, other) > same_block;
  const bool is_harmful =
      uses_l1 && (!order.is_after_threadfence || may_hit_stale_line(access, order.read_time));
  // The CUDA samples' idiom has one __threadfence() in each block, before it takes its ticket.
  if (!is_harmful && order.is_after_threadfence && lane.block->device_fence_time) return;
  const std::string why = in_a_race_with(*lane.cluster->launch, other) +
                          "that is released, but this side has no acquire or fence of enough scope "
                          "after it reads the flag";
  if (is_harmful)
    report_race(access, Finding::race, why + ", so its L1 cache may hold the old value", site);
  else
    warn(lane, Finding::race, access.site, describe_access(access) + why, site);
}

void check_unordered(const Access& access, Epoch other, u32 site) {
  if (has_observed(access.lane, other, access.address)) return;
  const UnacquiredOrder order =
      find_unacquired_order(access.lane, other, needed_reach(access, other));
  if (order.exists)
    report_missing_acquire(access, other, site, order);
  else if (!other.is_write && other.order != async_order)
    report_earlier_read(access, other, site, explain_race(access, other));
  else
    report_race(access, Finding::race, explain_race(access, other), site);
}

void report_non_coherent_load(const Access& access, Epoch write, u32 site) {
  const std::string writer =
      describe_thread(*access.lane.cluster->launch, write.cluster, write.thread);
  report_race(access, Finding::non_coherent_load,
              format_text("with a non-coherent load (ld.global.nc, from __ldg or a const "
                          "__restrict__ pointer), which may miss the write by %s in this launch",
                          writer.c_str()),
              site);
}

// Decides whether the cell's latest access, which `mine` is about to replace, should be kept in
// place of the kept one.
KB_INLINE bool should_keep(const Lane& lane, Epoch mine, Epoch latest, Epoch kept) {
  if (latest.is_write) return !mine.is_write;
  // If a read happens before this access, whatever is ordered after this access is safe from it.
  if (!latest.cluster || trivially_happens_before(latest, lane)) return false;
  if (!kept.cluster || trivially_happens_before(kept, lane)) return true;
  return !kept.is_write && distance(lane, latest) >= distance(lane, kept);
}

KB_INLINE void record_as_latest(const Lane& lane, ShadowCell& cell, Epoch mine, u16 site) {
  const Epoch latest = cell.epochs[ShadowCell::latest_access];
  const Epoch kept = cell.epochs[ShadowCell::kept_access];
  if (bit_cast<u64>(latest) == bit_cast<u64>(mine)) return;
  if (mine.is_write && kept.is_write) cell.epochs[ShadowCell::kept_access] = {};
  if (should_keep(lane, mine, latest, kept)) {
    cell.epochs[ShadowCell::kept_access] = latest;
    cell.sites[ShadowCell::kept_access] = cell.sites[ShadowCell::latest_access];
  }
  cell.epochs[ShadowCell::latest_access] = mine;
  cell.sites[ShadowCell::latest_access] = site;
}

}  // namespace

Epoch epoch_of(const Access& access) {
  const Lane& lane = access.lane;
  const bool is_async = access.async_op && access.async_op != in_flight;
  const u32 order = is_async ? async_order : access.order & (strong | block_scope | cluster_scope);
  const u32 time = access.async_op ? access.async_op : lane.cluster->time;
  return make_epoch(lane.cluster->id, lane.index, order, /*is_write=*/access.kind != reads, time);
}

void report_race(const Access& access, Finding finding, const std::string& why, u32 other_site) {
  if (access.kind == reads)
    report_undefined_read(access, finding, why, other_site);
  else
    report(access, finding, why, other_site);
}

void check_and_record(const Access& access, ShadowCell& cell, Epoch mine, bool is_silent) {
  Lane& lane = access.lane;
  // Such a read is not recorded, so that the cell has room for any others that race.
  if (lane.cluster->launch->tracks_values && taint_if_known_to_race(access)) return;
  for (int slot = 0; slot < ShadowCell::slot_count; ++slot) {
    const Epoch other = cell.epochs[slot];
    const bool conflicts = other.cluster && (other.is_write || mine.is_write);
    if (!conflicts) continue;
    if (access.order & non_coherent) {
      report_non_coherent_load(access, other, cell.sites[slot]);
      continue;
    }
    if (is_silent && other.time != in_flight) continue;  // No thread can tell that it happened.
    if (are_morally_strong(lane, mine, other)) continue;
    if (!happens_before(other, access)) check_unordered(access, other, cell.sites[slot]);
  }

  const u16 site = cell_site(access.site);
  const bool is_weak = !(mine.order & strong);
  const Epoch last_write = cell.epochs[ShadowCell::last_write];
  if (mine.is_write && (is_weak || !last_write.cluster || (last_write.order & strong))) {
    cell.epochs[ShadowCell::last_write] = mine;
    cell.sites[ShadowCell::last_write] = site;
    if (is_weak && !is_silent) {  // The loop above proved that it is ordered after these.
      cell.epochs[ShadowCell::latest_access] = {};
      cell.epochs[ShadowCell::kept_access] = {};
    }
    return;
  }

  record_as_latest(lane, cell, mine, site);
}

u32 record_plain_reads(const Access& access, ShadowCell* cells, u32 count, Epoch mine) {
  Lane& lane = access.lane;
  if (access.kind != reads || (access.order & non_coherent)) return 0;
  if (!lane.cluster->launch->history->tracker.racing_reads.empty()) return 0;
  const u16 site = cell_site(access.site);
  u64 ordered_write = 0;  // Neighbouring cells usually have the same one.
  for (u32 i = 0; i < count; ++i) {
    ShadowCell& cell = cells[i];
    const Epoch write = cell.epochs[ShadowCell::last_write];
    if (write.cluster != lane.cluster->id) return i;
    if (cell.epochs[ShadowCell::latest_access].is_write) return i;
    if (cell.epochs[ShadowCell::kept_access].is_write) return i;
    if (bit_cast<u64>(write) != ordered_write) {
      const bool needs_proxy_fence = access.is_in_async_proxy && write.order != async_order;
      if (needs_proxy_fence || (write.order & strong) || !happens_before(write, access)) return i;
      ordered_write = bit_cast<u64>(write);
    }
    record_as_latest(lane, cell, mine, site);
  }
  return count;
}

// The race check: compares an access with those in its shadow cell, and chooses which to keep.
#include <algorithm>

#include "machine.hpp"

namespace {

enum Distance { same_warp, same_block, same_cluster, other_cluster };

Distance distance(const Lane& lane, Epoch epoch) {
  if (epoch.cluster != lane.cluster->id) return other_cluster;
  const Lane& other = lane.cluster->lanes[epoch.thread];
  if (other.block != lane.block) return same_cluster;
  return other.warp != lane.warp ? same_block : same_warp;
}

// PTX calls two accesses morally strong if both are strong, and each one's scope includes the other
// thread. Such accesses do not race.
bool are_morally_strong(const Lane& lane, Epoch mine, Epoch other) {
  if (!(mine.order & other.order & strong)) return false;
  return !((mine.order | other.order) & block_scope) || distance(lane, other) <= same_block;
}

void report_race(const Access& access, Epoch other, u32 other_site) {
  Cluster& cluster = *access.lane.cluster;
  if (other.time == in_flight)
    return report(access, Finding::race, "while a cp.async to it has not been waited for",
                  other_site);
  if (other.order == async_order)
    return report(
        access, Finding::race,
        format_text("in a race with %s that %s it: no wait orders the two accesses",
                    cluster.async_op(other.time).description, other.is_write ? "writes" : "reads"),
        other_site);
  const bool is_same_block = distance(access.lane, other) <= same_block;
  report(access, Finding::race,
         format_text("in a race with a %s by %s: no %s orders the two accesses",
                     other.is_write ? "write" : "read",
                     describe_thread(*cluster.launch, other.cluster, other.thread).c_str(),
                     is_same_block ? "barrier" : "fence and atomic"),
         other_site);
}

// Decides whether the cell's latest access, which `mine` is about to replace, should be kept in
// place of the kept one.
bool should_keep(const Lane& lane, Epoch mine, Epoch latest, Epoch kept) {
  if (latest.is_write) return !mine.is_write;
  // If a read happens before this access, whatever is ordered after this access is safe from it.
  if (!latest.cluster || trivially_happens_before(latest, lane)) return false;
  if (!kept.cluster || trivially_happens_before(kept, lane)) return true;
  return !kept.is_write && distance(lane, latest) >= distance(lane, kept);
}

}  // namespace

Epoch epoch_of(const Access& access) {
  const Lane& lane = access.lane;
  const bool is_async = access.async_op && access.async_op != in_flight;
  const u32 order = is_async ? async_order : access.order & (strong | block_scope);
  const u32 time = access.async_op ? access.async_op : lane.cluster->time;
  return {lane.cluster->id, lane.index, order, /*is_write=*/access.kind != reads, time};
}

void check_and_record(const Access& access, ShadowCell& cell, Epoch mine, bool is_silent) {
  Lane& lane = access.lane;
  for (int slot = 0; slot < ShadowCell::slot_count; ++slot) {
    const Epoch other = cell.epochs[slot];
    const bool conflicts = other.cluster && (other.is_write || mine.is_write);
    if (!conflicts) continue;
    if (is_silent && other.time != in_flight) continue;  // No thread can tell that it happened.
    if (are_morally_strong(lane, mine, other)) continue;
    if (!happens_before(other, lane)) report_race(access, other, cell.sites[slot]);
  }

  const u16 site = std::min(access.site, 0xffffu);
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

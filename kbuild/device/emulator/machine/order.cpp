// What happened before what.
//
// Barriers of a whole block or warp set one time each (see is_plainly_before). All else is a graph:
// other barriers add the times of their threads, a fence records what its thread knows, a strong
// write publishes its cluster's fences at its address, and a strong read of it takes them in.
// An mbarrier's phase is a link too, and so ends the errands that were to signal it.
#include <algorithm>
#include <unordered_set>

#include "machine.hpp"

u32 tick(Lane& lane) {
  if (++lane.cluster->clock == in_flight)
    stop(*lane.cluster->launch, Ending::too_large, lane.site,
         "one block synchronises over 16 million times");
  return lane.cluster->clock;
}

static Knowledge& new_link(Cluster& cluster, const Knowledge* before) {
  Knowledge& link = cluster.fences->links.emplace_back();
  link.parents[0] = before;
  return link;
}

const Knowledge* join(Cluster& cluster, const Knowledge* a, const Knowledge* b) {
  if (!b || a == b || (a && (a->parents[0] == b || a->parents[1] == b))) return a;
  if (!a || b->parents[0] == a) return b;
  Knowledge& link = new_link(cluster, a);
  link.parents[1] = b;
  return &link;
}

const Knowledge* link_times(Cluster& cluster, const Knowledge* before, u32 first,
                            std::vector<u32> times) {
  Knowledge& link = new_link(cluster, before);
  link.cluster = cluster.id, link.first = first, link.times = std::move(times);
  return &link;
}

const Knowledge* link_phase(Cluster& cluster, const Knowledge* before, u32 mbarrier, u32 phases,
                            std::vector<u32> times) {
  link_times(cluster, before, 0, std::move(times));
  Knowledge& link = cluster.fences->links.back();
  link.mbarrier = mbarrier, link.count = phases;
  return &link;
}

u32 new_errand(Lane& lane, const Errand& errand) {
  tick(lane);  // so that they cannot outnumber the times
  lane.cluster->errands.push_back(errand);
  return lane.cluster->errands.size();
}

void witness(Lane& lane, u32 errand) {
  Stamp* free = lane.cluster->errands[errand - 1].witnesses;
  while (free->cluster) ++free;
  *free = {lane.cluster->id, lane.number, weak, false, tick(lane)};
}

void kb_fence(Thread& thread, u32 order) {
  Lane& lane = lane_of(thread);
  const std::lock_guard guard(lane.cluster->launch->mutex);
  lane.fence_time = tick(lane);
  lane.cluster->fences->list.push_back({lane.number, lane.fence_time, lane.warp->time,
                                        lane.block->time, !(order & narrow), lane.known});
}

void release(Lane& lane, u64 key) {
  const Fences& fences = *lane.cluster->fences;
  if (fences.list.empty()) return;
  Channel& channel = lane.cluster->launch->channels[key];
  std::vector<u32>& own = channel.by_cluster[fences.cluster];
  if (!own.empty() && channel.releases[own.back()].count == fences.list.size()) return;
  own.push_back(channel.releases.size());
  channel.releases.push_back({&fences, u32(fences.list.size())});
}

void acquire(Lane& lane, u64 key) {
  const auto& channels = lane.cluster->launch->channels;
  const auto found = channels.find(key);
  if (found == channels.end()) return;
  const u32 count = found->second.releases.size();
  if (lane.known && lane.known->channel == &found->second && lane.known->count == count) return;
  Knowledge& link = new_link(*lane.cluster, lane.known);
  link.channel = &found->second, link.count = count;
  lane.known = &link;
}

static bool covers_by_time(const Knowledge& link, Stamp stamp) {
  const u32 index = stamp.thread - link.first;
  return link.cluster == stamp.cluster && index < link.times.size() &&
         stamp.time < link.times[index];
}

static bool covers_by_fence(const Lane& lane, const Knowledge& link, Stamp stamp) {
  const auto found = link.channel->by_cluster.find(stamp.cluster);
  if (found == link.channel->by_cluster.end()) return false;
  const auto after = std::lower_bound(found->second.begin(), found->second.end(), link.count);
  if (after == found->second.begin()) return false;
  const Channel::Release& latest = link.channel->releases[after[-1]];
  const u32 threads = lane.cluster->launch->block_threads;
  for (u32 i = latest.count; i-- > 0;) {
    const Fence& fence = latest.fences->list[i];
    if (fence.time <= stamp.time) break;
    const bool reaches = fence.is_wide || (stamp.cluster == lane.cluster->id &&
                                           fence.thread / threads == lane.block->rank);
    if (!reaches || fence.thread / threads != stamp.thread / threads) continue;
    const bool same_warp = fence.thread % threads / 32 == stamp.thread % threads / 32;
    if (fence.thread == stamp.thread || stamp.time < fence.block_time ||
        (same_warp && stamp.time < fence.warp_time))
      return true;
  }
  return false;
}

static bool covers(const Lane& lane, const Knowledge& link, Stamp stamp) {
  if (stamp.order != by_errand)
    return link.channel ? covers_by_fence(lane, link, stamp) : covers_by_time(link, stamp);
  const Errand& errand = lane.cluster->errands[stamp.time - 1];
  if (errand.mbarrier)
    return link.cluster == stamp.cluster && link.mbarrier == errand.mbarrier &&
           link.count > errand.phase;
  return std::any_of(errand.witnesses, errand.witnesses + 4,
                     [&](Stamp seen) { return seen.cluster && covers(lane, link, seen); });
}

static bool search(Lane& lane, Stamp stamp) {
  if (stamp.order == by_errand)
    for (const Stamp seen : lane.cluster->errands[stamp.time - 1].witnesses)
      if (is_plainly_before(lane, seen)) return true;
  if (!lane.known) return false;
  for (const Knowledge* link : {lane.known, lane.known->parents[0], lane.last_cluster_barrier})
    if (link && !link->channel && covers(lane, *link, stamp)) return true;
  const std::lock_guard guard(lane.cluster->launch->mutex);
  std::vector<const Knowledge*> queue{lane.known};
  std::unordered_set<const Knowledge*> seen;
  std::unordered_map<const void*, u32> expanded;  // how much of each channel and fence list
  const auto visit = [&](const Knowledge* link) {
    if (link && seen.insert(link).second) queue.push_back(link);
  };
  // What those who released knew is looked at last, because there may be very many of them.
  for (size_t next = 0, deep = 0; deep < queue.size();) {
    if (next < queue.size()) {
      const Knowledge& link = *queue[next++];
      if (covers(lane, link, stamp)) return true;
      visit(link.parents[0]), visit(link.parents[1]);
    } else if (const Knowledge& link = *queue[deep++]; link.channel) {
      for (u32& r = expanded[link.channel]; r < link.count; ++r) {
        const Channel::Release& earlier = link.channel->releases[r];
        for (u32& f = expanded[earlier.fences]; f < earlier.count; ++f)
          if (earlier.fences->list[f].is_wide || earlier.fences->cluster == lane.cluster->id)
            visit(earlier.fences->list[f].known);
      }
    }
  }
  return false;
}

bool is_known(Lane& lane, Stamp stamp) {
  const u64 bits = bit_cast<u64>(stamp);
  if (bits == lane.proved[0] || bits == lane.proved[1]) return true;
  if (stamp.time == in_flight || !search(lane, stamp)) return false;
  lane.proved[1] = std::exchange(lane.proved[0], bits);
  return true;
}

// Searches the graph of vector clocks for a path from a thread back to an earlier access.
//
// PTX orders two threads when a release pattern synchronises with an acquire pattern. Walking
// backwards, such a path passes an acquire fence, an observation, a release, and a release fence.
// Both fences need a scope that holds both threads. A barrier may lie between a fence and its
// access, as it does in most code that uses __threadfence().
#include <algorithm>

#include "machine.hpp"

namespace {

// These three look only at one node, and not at its parents.

bool barrier_covers(const VectorClock& node, Epoch epoch) {
  const u32 index = epoch.thread - node.thread;
  return index < node.times.size() && epoch.time < node.times[index];
}

bool fence_covers(const VectorClock& node, Epoch epoch, u32 block_threads) {
  if (!node.times.empty())
    return barrier_covers(node, epoch) ||
           (epoch.thread - node.thread < block_threads && epoch.time < node.block_sync_time);
  if (node.thread == epoch.thread) return epoch.time < node.time;
  if (epoch.time >= std::max(node.block_sync_time, node.warp_sync_time)) return false;
  if (node.thread / block_threads != epoch.thread / block_threads) return false;
  return epoch.time < node.block_sync_time ||
         node.thread % block_threads / 32 == epoch.thread % block_threads / 32;
}

bool node_covers(const Lane& lane, const VectorClock& node, Epoch epoch, Reach reach) {
  if (node.cluster != epoch.cluster || node.reach > reach) return false;
  if (epoch.order != async_order) {
    if (node.kind != VectorClock::fence) return barrier_covers(node, epoch);
    return fence_covers(node, epoch, lane.cluster->launch->block_threads);
  }
  const AsyncOp& op = lane.cluster->async_op(epoch.time);
  if (op.mbarrier) return node.mbarrier == op.mbarrier && node.completed_phases > op.phase;
  for (const Epoch wait : op.waits)
    if (wait.cluster && node_covers(lane, node, wait, reach)) return true;
  return false;
}

// One breadth-first search.
class ClockSearch {
 public:
  enum Goal {
    formal_order,      // The order that PTX defines.
    unacquired_order,  // The same, but every observation counts as acquired.
    observed_write,    // An observation of the access itself, at `address`.
  };

  ClockSearch(Lane& lane, Epoch epoch, Reach reach, Goal goal, u64 address = 0)
      : lane_(lane),
        launch_(*lane.cluster->launch),
        guard_(launch_.mutex),
        epoch_(epoch),
        reach_(reach),
        goal_(goal),
        address_(address),
        number_(++launch_.search_count),
        can_prune_(epoch.order != async_order && goal != observed_write),
        first_useful_release_(can_prune_ ? first_release_after_epoch() : 0),
        queue_(lane.cluster->host->search_queue) {}

  UnacquiredOrder run() { return run_from(lane_.clock); }

  UnacquiredOrder run_from(const VectorClock* start) {
    queue_.clear();
    enqueue({start});
    // There may be very many releases, so those of other clusters than the access's come last.
    size_t visited = 0;
    for (size_t expanded = 0; expanded < queue_.size(); ++expanded) {
      while (visited < queue_.size()) {
        SearchStep step = queue_[visited++];
        if (visit(step)) return {true, step.is_after_threadfence, step.read_time};
      }
      if (queue_[expanded].node->release_log) follow_all_releases(queue_[expanded]);
    }
    return {};
  }

 private:
  // Any path through a release starts with one that the access's cluster made after the access.
  u64 first_release_after_epoch() const {
    const auto found = launch_.release_times.find(epoch_.cluster);
    if (found == launch_.release_times.end()) return ~0ull;
    const auto is_earlier = [&](const ReleaseTime& each) { return each.time <= epoch_.time; };
    const auto first = std::partition_point(found->second.begin(), found->second.end(), is_earlier);
    return first == found->second.end() ? ~0ull : first->number;
  }

  bool is_too_early(const VectorClock& node) const {
    if (!can_prune_) return false;
    if (node.cluster == epoch_.cluster) return node.time < epoch_.time;
    return node.earlier_releases <= first_useful_release_;
  }

  void enqueue(const SearchStep& step) {
    const VectorClock* node = step.node;
    if (!node || is_too_early(*node)) return;
    if (step.needed != Scope::none && !node->can_release) return;
    if (node->last_search != number_) node->visited_states = 0;
    node->last_search = number_;
    const u16 state = 1 << (4 * u32(step.acquired) + u32(step.needed));
    if (node->visited_states & state) return;
    node->visited_states |= state;
    queue_.push_back(step);
  }

  bool is_goal(const VectorClock& node) const {
    if (goal_ != observed_write) return node_covers(lane_, node, epoch_, reach_);
    return node.address == address_ && bit_cast<u64>(node.observed_write) == bit_cast<u64>(epoch_);
  }

  bool visit(SearchStep& step) {
    const VectorClock& node = *step.node;
    const bool has_reach = node.reach <= reach_;
    if (has_reach && step.needed != Scope::none && node.release_scope >= step.needed) {
      step.needed = Scope::none;
      if (step.is_unacquired && !node.is_sequential) step.is_after_threadfence = false;
      step.is_unacquired = false;
    }
    if (has_reach && step.needed == Scope::none) {
      if (is_goal(node)) return true;
      if (node.kind == VectorClock::fence)
        step.acquired = std::max(step.acquired, node.acquire_scope);
    }
    if (node.release_log) follow_likely_releases(step);
    for (const VectorClock* parent : node.parents) {
      SearchStep next = step;
      next.node = parent;
      enqueue(next);
    }
    return false;
  }

  // The widest scope in which the observation at this step has been acquired.
  static Scope acquired_scope(const SearchStep& step) {
    if (step.needed != Scope::none) return Scope::none;
    return std::max(step.acquired, step.node->acquire_scope);
  }

  bool can_follow(const SearchStep& step) const {
    return goal_ == unacquired_order || acquired_scope(step) != Scope::none;
  }

  void follow(SearchStep step, const Release& release) {
    const VectorClock& read = *step.node;
    Scope distance = Scope::device;
    if (release.cluster == read.cluster) {
      const u32 threads = launch_.block_threads;
      distance = release.thread / threads == read.thread / threads ? Scope::block : Scope::cluster;
    }
    if (acquired_scope(step) < distance) {
      if (goal_ != unacquired_order) return;
      step.is_unacquired = true;
      if (!step.read_time && read.cluster == lane_.cluster->id) step.read_time = read.time;
    }
    step.node = release.clock;
    step.acquired = Scope::none;
    step.needed = std::max(step.needed, distance);
    enqueue(step);
  }

  void follow_likely_releases(const SearchStep& step) {
    const VectorClock& read = *step.node;
    const ReleaseLog& log = *read.release_log;
    const auto found = log.indices_by_cluster.find(epoch_.cluster);
    if (!can_follow(step) || found == log.indices_by_cluster.end()) return;
    const std::vector<u32>& indices = found->second;
    auto index = std::partition_point(indices.begin(), indices.end(), [&](u32 i) {
      return i < read.first_release || log.releases[i].number < first_useful_release_;
    });
    if (index != indices.end() && *index < read.end_release) follow(step, log.releases[*index]);
  }

  void follow_all_releases(SearchStep step) {
    // The queue has the step as it was before its visit, which changes nothing at an observation.
    if (!can_follow(step)) return;
    const VectorClock& read = *step.node;
    const ReleaseLog& log = *read.release_log;
    const bool was_searched = log.last_search == number_;
    for (u32 i = read.end_release; i-- > read.first_release;) {
      if (log.releases[i].number < first_useful_release_) break;
      if (was_searched && log.searched[0] <= i && i < log.searched[1])
        i = log.searched[0];
      else
        follow(step, log.releases[i]);
    }
    const bool has_followed_all =
        goal_ == unacquired_order || acquired_scope(step) == Scope::device;
    if (!has_followed_all || (was_searched && log.searched[1] > read.end_release)) return;
    log.last_search = number_;
    log.searched[0] = read.first_release;
    log.searched[1] = read.end_release;
  }

  Lane& lane_;
  Launch& launch_;
  const std::lock_guard<std::recursive_mutex> guard_;
  const Epoch epoch_;
  const Reach reach_;
  const Goal goal_;
  const u64 address_;
  const u64 number_;
  const bool can_prune_;
  const u64 first_useful_release_;
  std::vector<SearchStep>& queue_;
};

bool search_for_order(Lane& lane, Epoch epoch, Reach reach) {
  if (epoch.order == async_order) {
    for (const Epoch wait : lane.cluster->async_op(epoch.time).waits)
      if (trivially_happens_before(wait, lane)) return true;
  }
  if (!lane.clock) return false;
  // The answer is usually in one of the newest barriers, and reading those needs no lock.
  for (const VectorClock* node : {lane.clock, lane.clock->parents[0], lane.cluster_barrier_clock})
    if (node && node_covers(lane, *node, epoch, reach)) return true;
  return ClockSearch(lane, epoch, reach, ClockSearch::formal_order).run().exists;
}

}  // namespace

bool clock_covers(Lane& lane, Epoch epoch, Reach reach) {
  const std::pair proof(bit_cast<u64>(epoch), reach);
  auto& proved = lane.proved_epochs;
  for (const auto& each : proved)
    if (each == proof) return true;
  if (epoch.time == in_flight || !search_for_order(lane, epoch, reach)) return false;
  std::copy_backward(proved.begin(), proved.end() - 1, proved.end());
  proved.front() = proof;
  return true;
}

bool is_covered_by(const VectorClock& clock, Epoch epoch, Lane& lane) {
  if (node_covers(lane, clock, epoch, any_fence)) return true;
  if (!clock.parents[0]) return false;
  return ClockSearch(lane, epoch, any_fence, ClockSearch::unacquired_order).run_from(&clock).exists;
}

bool has_observed(Lane& lane, Epoch write, u64 address) {
  if (!lane.clock || !write.is_write || !(write.order & strong)) return false;
  return ClockSearch(lane, write, any_fence, ClockSearch::observed_write, address).run().exists;
}

UnacquiredOrder find_unacquired_order(Lane& lane, Epoch epoch, Reach reach) {
  if (!lane.clock || epoch.time == in_flight) return {};
  return ClockSearch(lane, epoch, reach, ClockSearch::unacquired_order).run();
}

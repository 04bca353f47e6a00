// Runs a launch: clusters across the host's cores, and a cluster's threads as fibers on one.
#include <algorithm>
#include <chrono>
#include <thread>

#include "machine.hpp"

namespace {

constexpr s32 fuel_per_turn = 4096;
thread_local Worker* this_worker;

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

u64 instructions(const Launch& launch, const Worker& worker) {
  u64 total = 0;
  for (u32 run = 0; run < launch.run_count; ++run) total += worker.hits[run] * launch.weights[run];
  return total;
}

void check_budget(Launch& launch, const Worker& worker) {
  if (launch.instruction_budget && instructions(launch, worker) > launch.instruction_budget)
    stop(launch, Ending::over_budget, no_site, "");
}

std::unique_ptr<Cluster> make_cluster(Launch& launch, Worker& worker) {
  auto cluster = std::make_unique<Cluster>();
  const u32 threads = launch.block_threads, warps = (threads + 31) / 32, *size = launch.block;
  cluster->launch = &launch, cluster->worker = &worker;
  cluster->blocks.resize(launch.cluster_blocks);
  cluster->warps.resize(launch.cluster_blocks * warps);
  cluster->lanes.resize(launch.cluster_blocks * threads);
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    Block& block = cluster->blocks[rank];
    block.rank = rank, block.lanes = &cluster->lanes[rank * threads];
    block.shared.resize(launch.shared_owner.size());
    block.cells = std::make_unique<Cell[]>((block.shared.size() >> launch.shared_granule) + 1);
    for (u32 n = 0; n < threads; ++n) {
      Lane& lane = block.lanes[n];
      Warp& warp = cluster->warps[rank * warps + n / 32];
      if (n % 32 == 0) warp.lanes = &lane;
      warp.all |= 1u << n % 32;
      static_cast<Thread&>(lane) = {{n % size[0], n / size[0] % size[1], n / size[0] / size[1]},
                                    n % 32,
                                    rank << window_shift,
                                    0,
                                    worker.hits.data(),
                                    launch.params,
                                    block.place};
      lane.cluster = cluster.get(), lane.block = &block, lane.warp = &warp,
      lane.number = rank * threads + n;
    }
  }
  return cluster;
}

void begin_cluster(Cluster& cluster, u32 index) {
  cluster.id = index + 1, cluster.clock = 1, cluster.started = 0,
  cluster.live = cluster.lanes.size();
  cluster.barrier = {};
  if (!cluster.fences) cluster.fences = std::make_unique<Fences>();
  cluster.fences->cluster = cluster.id;
  cluster.mbarriers.clear(), cluster.errands.clear();
  cluster.mbarrier_count = cluster.time_outs = cluster.proxy_time = 0;
  for (Warp& warp : cluster.warps) {
    warp.live = warp.all,
    warp.time = warp.wgmma_issued = warp.wgmma_groups = warp.wgmma_awaited = 0;
    warp.wgmma_errands.clear(), warp.wgmma_operands.clear();
  }
  for (Block& block : cluster.blocks) {
    place_block(*cluster.launch, index, block.rank, block.place);
    block.live = cluster.launch->block_threads, block.time = 0;
    for (Barrier& barrier : block.barriers)
      if (barrier.arrivals) barrier = {};
  }
}

void end_cluster(Cluster& cluster) {
  Launch& launch = *cluster.launch;
  if (cluster.fences->list.empty()) {
    cluster.fences->links.clear();
  } else {
    const std::lock_guard guard(launch.mutex);
    launch.retired.push_back(std::move(cluster.fences));
  }
  launch.last_progress = seconds();
  --launch.resident;
  check_budget(launch, *cluster.worker);
}

void run_thread(Lane& lane, Fiber* fiber) {
  Cluster& cluster = *lane.cluster;
  Block& block = *lane.block;
  lane.fiber = fiber, lane.fuel = fuel_per_turn, lane.known = nullptr,
  lane.status = Status::running;
  lane.has_arrived = false, lane.fence_time = 0, lane.polled[0] = lane.polled[1] = 0;
  lane.proved[0] = lane.proved[1] = 0;
  lane.last_cluster_barrier = nullptr;
  cluster.launch->kernel(lane);
  if (!lane.copies.empty() || !lane.bulk_stores.empty()) end_copies(lane);
  lane.status = Status::exited;
  lane.warp->live &= ~(1u << lane.laneid);
  --cluster.live, --block.live;
  if (block.visitor.cluster && is_before(lane, block.visitor)) block.visitor = {};
  if (block.visitor.cluster && !block.live)
    fault(cluster.lanes[block.visitor.thread], block.visitor_site,
          text("uses the shared memory of block %u of its cluster, and no barrier keeps that block "
               "from ending first",
               block.rank));
  if (!lane.warp->live && cluster.launch->tallies) settle_counts(*cluster.launch, *lane.warp);
  if (lane.warp->waiting || cluster.barrier.arrivals) leave_meetings(lane);
}

// A thread that ends without waiting hands its fiber straight to the next.
void fiber_main() {
  Worker& worker = *this_worker;
  Lane* lane = worker.current;
  Fiber* fiber = lane->fiber;
  Cluster& cluster = *lane->cluster;
  try {
    try {
      run_thread(*lane, fiber);
      while (cluster.woken.empty() && cluster.started < cluster.lanes.size())
        run_thread(cluster.lanes[cluster.started++], fiber);
    } catch (const std::bad_alloc&) {
      stop(*cluster.launch, Ending::too_large, no_site, "the host is out of memory");
    }
  } catch (const Stop&) {
  }
  worker.fibers.give_back(fiber);
  fiber->context.switch_to(worker.context);
}

// Runs until the cluster ends (true), or all of its threads seem to wait for another (false).
bool advance(Cluster& cluster) {
  Worker& worker = *cluster.worker;
  cluster.polls = 0;
  while (cluster.live) {
    Lane* lane;
    if (!cluster.woken.empty()) {
      lane = cluster.woken.back();
      cluster.woken.pop_back();
    } else if (cluster.started < cluster.lanes.size()) {
      lane = &cluster.lanes[cluster.started++];
      lane->fiber = worker.fibers.take(fiber_main);
    } else if (cluster.yielded.empty()) {
      if (!time_out_waits(cluster)) report_deadlock(cluster);
      continue;
    } else if (cluster.polls > 4 * cluster.yielded.size()) {
      return false;
    } else {
      lane = cluster.yielded.front();
      cluster.yielded.pop_front();
    }
    worker.current = lane;
    worker.context.switch_to(lane->fiber->context);
    if (cluster.launch->stopped.load(std::memory_order_relaxed)) throw Stop();
  }
  return true;
}

// A worker runs one cluster at a time. When every worker's clusters only wait, it starts another,
// up to as many as the target holds at once, so that a grid-wide barrier can complete.
void run_clusters(Launch& launch, Worker& worker) {
  std::deque<std::unique_ptr<Cluster>> active;
  std::unique_ptr<Cluster> spare;
  bool is_busy = false;
  const auto set_busy = [&](bool busy) {
    launch.busy_workers += int(busy) - int(is_busy);
    is_busy = busy;
  };
  for (size_t stalls = 0;;) {
    if (stalls >= active.size()) {
      set_busy(false);
      stalls = 0;
      const bool may_start =
          active.empty() || (!launch.busy_workers && launch.resident < launch.resident_clusters);
      if (const u32 index =
              may_start && launch.next_cluster < launch.cluster_count ? launch.next_cluster++ : ~0u;
          index < launch.cluster_count) {
        set_busy(true);
        ++launch.resident;
        active.push_front(spare ? std::move(spare) : make_cluster(launch, worker));
        begin_cluster(*active.front(), index);
      } else if (active.empty()) {
        return;
      } else {
        std::this_thread::yield();
      }
    }
    auto cluster = std::move(active.front());
    active.pop_front();
    try {
      if (advance(*cluster)) {
        end_cluster(*cluster);
        spare = std::move(cluster);
        stalls = 0;
      } else {
        active.push_back(std::move(cluster));
        ++stalls;
      }
    } catch (const Stop&) {  // other workers may still be looking at these
      const std::lock_guard guard(launch.mutex);
      active.push_back(std::move(cluster));
      for (auto& each : active) launch.retired.push_back(std::move(each->fences));
      return;
    }
  }
}

void work(Launch& launch, Worker& worker) {
  this_worker = &worker;
  worker.fibers.reclaim_all();
  worker.hits.assign(launch.run_count, 0);
  worker.ticks = 0;
  try {
    run_clusters(launch, worker);
  } catch (const std::bad_alloc&) {
    if (!launch.stopped.exchange(true))
      *launch.outcome = {Ending::too_large, no_site, no_site, "the host is out of memory"};
  }
  const std::lock_guard guard(launch.mutex);
  for (u32 run = 0; run < launch.run_count; ++run) launch.hits[run] += worker.hits[run];
}

void run_launch(Launch& launch) {
  const u32 *grid = launch.grid, *size = launch.cluster;
  launch.block_threads = launch.block[0] * launch.block[1] * launch.block[2];
  launch.cluster_blocks = size[0] * size[1] * size[2];
  const u64 clusters = u64(grid[0]) * grid[1] * grid[2] / launch.cluster_blocks;
  if (clusters >= 1 << 24)
    stop(launch, Ending::too_large, no_site, "the grid has over 16 million blocks");
  if (launch.cluster_blocks > 8)
    stop(launch, Ending::too_large, no_site, "a cluster has over 8 blocks");
  launch.cluster_count = clusters;
  launch.workers =
      std::min<u64>({launch.workers, clusters,
                     1 + clusters * launch.cluster_blocks * launch.block_threads / 4096});
  launch.last_progress = seconds();

  for (u32 i = 0; i < launch.shared_count; ++i) {
    const Span& span = launch.shared[i];
    launch.shared_owner.resize(span.start, 0);
    launch.shared_owner.resize(span.start + span.size, 1);
  }
  std::deque<Mapping> shadows;
  for (u32 i = 0; i < launch.buffer_count; ++i) {
    const Span& span = launch.buffers[i];
    if (!span.read_only) {
      shadows.emplace_back(((span.size >> launch.global_granule) + 2) * sizeof(Cell));
      madvise(shadows.back().data, shadows.back().size, MADV_HUGEPAGE);
    }
    launch.cells.push_back(span.read_only ? nullptr : reinterpret_cast<Cell*>(shadows.back().data));
  }

  static std::deque<Worker> workers;
  while (workers.size() < launch.workers) workers.emplace_back();
  std::vector<std::thread> threads;
  for (u32 i = 1; i < launch.workers; ++i)
    threads.emplace_back(work, std::ref(launch), std::ref(workers[i]));
  work(launch, workers[0]);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void place_block(const Launch& launch, u32 cluster, u32 rank, u32 (*place)[3]) {
  const auto at = [&](Special which) { return place[u32(which)]; };
  for (int axis = 0; axis < 3; ++axis) {
    const u32 size = launch.cluster[axis], count = launch.grid[axis] / size;
    at(Special::ntid)[axis] = launch.block[axis], at(Special::nctaid)[axis] = launch.grid[axis];
    at(Special::cluster_nctaid)[axis] = size, at(Special::nclusterid)[axis] = count;
    at(Special::cluster_ctaid)[axis] = rank % size, at(Special::clusterid)[axis] = cluster % count;
    at(Special::ctaid)[axis] = cluster % count * size + rank % size;
    rank /= size, cluster /= count;
  }
}

void wake(Lane& lane) { lane.cluster->woken.push_back(&lane); }

void wait(Lane& lane, u32 site, Status status) {
  lane.site = site, lane.status = status;
  lane.fiber->context.switch_to(lane.cluster->worker->context);
  lane.status = Status::running;
}

void yield(Lane& lane, u32 site, bool is_polling) {
  Cluster& cluster = *lane.cluster;
  Launch& launch = *cluster.launch;
  if (seconds() - launch.last_progress > launch.time_limit)
    stop(launch, Ending::time_limit, site, describe_thread(launch, cluster.id, lane.number));
  if (!is_polling) check_budget(launch, *cluster.worker);
  cluster.polls += is_polling;
  cluster.yielded.push_back(&lane);
  lane.site = site, lane.fuel = fuel_per_turn;
  lane.fiber->context.switch_to(cluster.worker->context);
}

void kb_take_turns(Thread& thread, u32 site) { yield(lane_of(thread), site, false); }

u64 kb_special(Thread& thread, Special which) {
  const Lane& lane = lane_of(thread);
  const Launch& launch = *lane.cluster->launch;
  switch (which) {
    case Special::cluster_ctarank:
      return lane.block->rank;
    case Special::cluster_nctarank:
      return launch.cluster_blocks;
    case Special::is_explicit_cluster:
      return launch.cluster_blocks > 1;
    case Special::warpid:
      return (&lane - lane.block->lanes) / 32;
    case Special::nwarpid:
      return 64;
    case Special::smid:
      return ((lane.cluster->id - 1) * launch.cluster_blocks + lane.block->rank) % launch.sms;
    case Special::nsmid:
      return launch.sms;
    case Special::dynamic_smem_size:
      return launch.dynamic_bytes;
    case Special::workspace:
      return launch.workspace;
    default:
      return lane.cluster->worker->ticks += 16;  // clocks only promise to advance
  }
}

extern "C" void kb_launch(const Request* request, Outcome* outcome) {
  Launch launch;
  static_cast<Request&>(launch) = *request;
  launch.outcome = outcome;
  *outcome = {Ending::done, no_site, no_site, {}};
  try {
    run_launch(launch);
  } catch (const Stop&) {
  } catch (const std::exception&) {
    *outcome = {Ending::too_large, no_site, no_site, "the host is out of memory"};
  }
}

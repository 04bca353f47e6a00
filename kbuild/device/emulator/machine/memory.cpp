// Loads, stores and atomics, and every check on them.
#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace {

// The array or buffer that an address lies in, or is nearest to.
const Span* nearest_span(const Access& access) {
  const Launch& launch = *access.lane.cluster->launch;
  if (access.region() != shared_region) {
    const u64 index = access.region() - first_buffer_region;
    return index < launch.buffer_count ? &launch.buffers[index] : nullptr;
  }
  const s64 at = access.offset() % (1 << window_shift);
  const auto distance = [at](const Span& span) {
    return std::max({s64(span.start) - at, at - s64(span.start + span.size) + 1, 0ll});
  };
  const Span* end = launch.shared + launch.shared_count;
  const Span* found = std::min_element(
      launch.shared, end, [&](const Span& a, const Span& b) { return distance(a) < distance(b); });
  return found == end ? nullptr : found;
}

}  // namespace

void refuse(const Access& access, const std::string& why, u32 other_site) {
  std::string place = text("address 0x%llx", access.address);
  if (const Span* span = nearest_span(access)) {
    const s64 at = (access.region() == shared_region ? access.offset() % (1 << window_shift)
                                                     : access.offset()) -
                   span->start;
    const s64 size = span->element_size;
    place = text("%s %lld of %s", size > 1 ? "element" : "byte", at / size - (at % size < 0),
                 span->name);
  } else if (access.region() == local_region) {
    place = text("byte %llu of its local memory", access.offset());
  }
  fault(access.lane, access.site,
        text("%s %u byte(s) at %s, %s", access.verb(), access.size, place.c_str(), why.c_str()),
        other_site);
}

namespace {

[[noreturn]] void out_of_bounds(const Access& access) {
  const Span* span = nearest_span(access);
  if (!span) refuse(access, "which is out of bounds: it is in no buffer");
  const u64 at =
      access.region() == shared_region ? access.offset() % (1 << window_shift) : access.offset();
  refuse(access, text("which is out of bounds: %s of %s",
                      at < span->start ? "before the start" : "past the end", span->name));
}

[[noreturn]] void race(const Access& access, Stamp other, u32 other_site) {
  if (other.time == in_flight)
    refuse(access, "while a cp.async to it has not been waited for", other_site);
  if (other.order == by_errand)
    refuse(
        access,
        text("in a race with %s that %s it: no wait orders the two",
             access.lane.cluster->errands[other.time - 1].what, other.writes ? "writes" : "reads"),
        other_site);
  const Launch& launch = *access.lane.cluster->launch;
  const bool same_block = other.cluster == access.lane.cluster->id &&
                          other.thread / launch.block_threads == access.lane.block->rank;
  refuse(access,
         text("in a race with a %s by %s: no %s orders the two", other.writes ? "write" : "read",
              describe_thread(launch, other.cluster, other.thread).c_str(),
              same_block ? "barrier" : "fence and atomic"),
         other_site);
}

int distance(const Lane& lane, Stamp stamp) {
  if (stamp.cluster != lane.cluster->id) return 3;
  const Lane& other = lane.cluster->lanes[stamp.thread];
  return (other.block != lane.block) + (other.warp != lane.warp);
}

// Slot 0 has the last write, though a strong one does not displace a plain one, which later strong
// accesses may still race with. Slots 1 and 2 have the other accesses since: the latest,
// and the one that a later write is least likely to be ordered after.
void record(const Access& access, Cell& cell, Stamp mine, bool is_silent) {
  Lane& lane = access.lane;
  for (int slot = 0; slot < 3; ++slot) {
    const Stamp other = cell.stamps[slot];
    if (!other.cluster || !(other.writes || mine.writes)) continue;
    if (is_silent && other.time != in_flight) continue;  // storing what is there changes nothing
    if (mine.order & other.order & strong &&
        (!((mine.order | other.order) & narrow) || distance(lane, other) < 2))
      continue;
    if (!is_before(lane, other)) race(access, other, cell.sites[slot]);
  }
  const u16 site = std::min(access.site, 0xffffu);
  const bool is_plain = !(mine.order & strong);
  if (mine.writes && (is_plain || !cell.stamps[0].cluster || cell.stamps[0].order & strong)) {
    cell.stamps[0] = mine, cell.sites[0] = site;
    if (is_plain && !is_silent) cell.stamps[1] = cell.stamps[2] = {};
    return;
  }
  const Stamp latest = cell.stamps[1], kept = cell.stamps[2];
  if (bit_cast<u64>(latest) == bit_cast<u64>(mine)) return;
  if (mine.writes && kept.writes) cell.stamps[2] = {};
  const bool matters =
      latest.writes ? !mine.writes : latest.cluster && !is_plainly_before(lane, latest);
  if (matters && (latest.writes || !kept.cluster || is_plainly_before(lane, kept) ||
                  (!kept.writes && distance(lane, latest) >= distance(lane, kept))))
    cell.stamps[2] = latest, cell.sites[2] = cell.sites[1];
  cell.stamps[1] = mine, cell.sites[1] = site;
}

Stamp stamp_of(const Access& access) {
  const Lane& lane = access.lane;
  const u32 order = access.errand && access.errand != in_flight ? by_errand : access.order;
  return {lane.cluster->id, lane.number, order & (strong | narrow), access.kind != reads,
          access.errand ? access.errand : lane.cluster->clock};
}

bool stores_the_same(const void* value, const u8* data, u32 size) {
  return value && std::memcmp(value, data, size) == 0;
}

u8* check_buffer(const Access& access, const void* value) {
  const Launch& launch = *access.lane.cluster->launch;
  const u64 index = access.region() - first_buffer_region;
  if (index >= launch.buffer_count) out_of_bounds(access);
  const Span& span = launch.buffers[index];
  const u64 at = access.offset() - span.start;
  if (at >= span.size || at + access.size > span.size) out_of_bounds(access);
  if (launch.tallies && access.is_counted && span.read_only != 2)
    count_access(access.lane, access.site, access.address, access.size);
  if (span.read_only) {
    if (access.kind & writes)
      refuse(access,
             span.read_only == 1
                 ? text("and so has changed its input %s; if it should, mark it `inout`", span.name)
                 : "which is constant");
    return span.data + at;
  }
  const bool is_defined = !span.written || !std::memchr(span.written + at, 0, access.size);
  const Stamp mine = stamp_of(access);
  const u64 first = access.offset() >> launch.global_granule,
            last = (access.offset() + access.size - 1) >> launch.global_granule;
  for (u64 granule = first; granule <= last; ++granule) {
    Cell& cell = launch.cells[index][granule - (span.start >> launch.global_granule)];
    struct Hold {
      std::atomic<bool>* busy;
      ~Hold() {
        if (busy) busy->store(false, std::memory_order_release);
      }
    } hold{launch.workers > 1 ? &cell.busy : nullptr};
    // A search of the order takes the launch's mutex, so take that first where one may be needed.
    std::unique_lock guard(access.lane.cluster->launch->mutex, std::defer_lock);
    if (hold.busy && access.lane.known) guard.lock();
    while (hold.busy && cell.busy.exchange(true, std::memory_order_acquire)) {
    }
    record(access, cell, mine, is_defined && stores_the_same(value, span.data + at, access.size));
    if (value && granule == last) std::memcpy(span.data + at, value, access.size);
  }
  if (!is_defined && access.kind & reads) refuse(access, "which nothing has written");
  if (!is_defined) std::memset(span.written + at, 1, access.size);
  return span.data + at;
}

u8* check_shared(const Access& access, const void* value) {
  Lane& lane = access.lane;
  Cluster& cluster = *lane.cluster;
  const Launch& launch = *cluster.launch;
  const u64 rank = access.offset() >> window_shift, at = access.offset() % (1 << window_shift);
  const std::vector<u8>& owned = launch.shared_owner;
  if (rank >= cluster.blocks.size() || at + access.size > owned.size() || !owned[at] ||
      !owned[at + access.size - 1])
    out_of_bounds(access);
  Block& block = cluster.blocks[rank];
  const Stamp mine = stamp_of(access);
  if (&block != lane.block) {
    if (!block.live) refuse(access, text("in block %llu of its cluster, which has ended", rank));
    block.visitor = mine, block.visitor_site = access.site;
  }
  if (launch.tallies && access.is_counted)
    count_access(lane, access.site, access.address, access.size);
  u8* data = &block.shared[at];
  for (u64 granule = at >> launch.shared_granule;
       granule <= (at + access.size - 1) >> launch.shared_granule; ++granule) {
    Cell& cell = block.cells[granule];
    bool is_defined = false;
    for (Stamp& stamp : cell.stamps) {
      if (stamp.cluster != cluster.id) stamp = {};  // left by an earlier block
      is_defined |= stamp.writes;
    }
    if (!is_defined && access.kind & reads)
      refuse(access, "which nothing has written, or not before a barrier");
    record(access, cell, mine, is_defined && stores_the_same(value, data, access.size));
    if (const Stamp last = cell.stamps[0]; access.errand && access.kind == reads &&
                                           last.order != by_errand &&
                                           last.time >= cluster.proxy_time)
      refuse(access, "with no fence.proxy.async since it was written", cell.sites[0]);
  }
  if (value) std::memcpy(data, value, access.size);
  return data;
}

}  // namespace

u8* perform(const Access& access, const void* value, u32 alignment) {
  if (access.address & ((alignment ? alignment : access.size) - 1))
    refuse(access, text("which is misaligned: the address must be a multiple of %u",
                        alignment ? alignment : access.size));
  if (access.region() >= first_buffer_region) return check_buffer(access, value);
  if (access.region() == shared_region) return check_shared(access, value);
  Lane& lane = access.lane;
  const u64 end = access.offset() + access.size;
  if (access.region() == param_region && access.kind == reads &&
      end <= lane.cluster->launch->param_bytes)
    return const_cast<u8*>(lane.params) + access.offset();
  if (access.region() != local_region) out_of_bounds(access);
  if (end > lane.local_top)
    refuse(access, text("which is out of bounds: past the end of its %u bytes", lane.local_top));
  if (value) std::memcpy(lane.fiber->local() + access.offset(), value, access.size);
  return lane.fiber->local() + access.offset();
}

namespace {

KB_INLINE void copy_bytes(void* to, const void* from, u32 size) {
  if (size == 4)
    std::memcpy(to, from, 4);
  else if (size == 16)
    std::memcpy(to, from, 16);
  else
    std::memcpy(to, from, size);
}

// Most plain accesses are of two simple kinds, which need few of the checks above: a read of an
// input, and an access to one granule that no other thread has touched. Returns null for the rest.
KB_INLINE u8* perform_simply(Lane& lane, u32 site, u64 address, u32 size, bool is_write) {
  const Launch& launch = *lane.cluster->launch;
  const u64 index = (address >> region_shift) - first_buffer_region,
            offset = address & ((1ull << region_shift) - 1);
  if (index >= launch.buffer_count || address & (size - 1) || launch.tallies) return nullptr;
  const Span& span = launch.buffers[index];
  const u64 at = offset - span.start;
  if (at >= span.size || at + size > span.size) return nullptr;
  if (span.read_only) return is_write ? nullptr : span.data + at;
  if (size > 1u << launch.global_granule || launch.workers > 1) return nullptr;
  if (span.written && std::memchr(span.written + at, 0, size)) return nullptr;
  Cell& cell =
      launch
          .cells[index][(offset >> launch.global_granule) - (span.start >> launch.global_granule)];
  const Stamp mine{lane.cluster->id, lane.number, weak, is_write, lane.cluster->clock};
  for (const Stamp other : cell.stamps)
    if (other.cluster &&
        (other.cluster != mine.cluster || other.thread != mine.thread || other.order))
      return nullptr;
  cell.stamps[!is_write] = mine, cell.sites[!is_write] = std::min(site, 0xffffu);
  return span.data + at;
}

// A strong access, which can synchronise. `change` gets the bytes.
template <class Change>
void perform_strong(const Access& access, void* old, Change change) {
  Lane& lane = access.lane;
  const u64 key = access.region() == shared_region
                      ? access.address | u64(lane.cluster->id) << (region_shift + 1) | 1ull << 39
                      : access.address;
  u64 seen = 0;
  {
    const std::lock_guard guard(lane.cluster->launch->mutex);
    if (access.order & releases) kb_fence(lane, access.order);
    if (old) acquire(lane, key);
    u8* data = perform(access);
    if (old)
      std::memcpy(old, data, access.size), std::memcpy(&seen, data, std::min(access.size, 8u));
    change(data);
    if (access.kind & writes) release(lane, key);
    if (!old || std::memcmp(old, data, access.size)) return;
  }
  // Seeing the same value at the same place again is waiting for someone else.
  const u64 print = access.address * 0x9e3779b97f4a7c15 ^ seen;
  if (print == lane.polled[0] || print == lane.polled[1]) yield(lane, access.site, true);
  lane.polled[1] = lane.polled[0], lane.polled[0] = print;
}

}  // namespace

void kb_load(Thread& thread, u32 site, u64 address, void* to, u32 size, u32 order) {
  if (const u8* data =
          order ? nullptr : perform_simply(lane_of(thread), site, address, size, false))
    return copy_bytes(to, data, size);
  const Access access{lane_of(thread), site, address, size, order, reads};
  if (order)
    perform_strong(access, to, [](u8*) {});
  else
    copy_bytes(to, perform(access), size);
}

void kb_store(Thread& thread, u32 site, u64 address, const void* from, u32 size, u32 order) {
  if (u8* data = order ? nullptr : perform_simply(lane_of(thread), site, address, size, true))
    return copy_bytes(data, from, size);
  const Access access{lane_of(thread), site, address, size, order, writes};
  if (order)
    perform_strong(access, nullptr, [&](u8* data) { std::memcpy(data, from, size); });
  else
    perform(access, from);
}

void kb_atomic(Thread& thread, u32 site, u64 address, void* old, u32 size, u32 order,
               void (*update)(void*, const void*), const void* operands) {
  perform_strong({lane_of(thread), site, address, size, order, reads | writes}, old,
                 [&](u8* data) { update(data, operands); });
}

void restamp(Lane& lane, u64 address, u32 size, u32 errand) {
  const Launch& launch = *lane.cluster->launch;
  const u64 index = (address >> region_shift) - first_buffer_region;
  const bool is_shared = address >> region_shift == shared_region;
  const u32 granule = is_shared ? launch.shared_granule : launch.global_granule;
  const u64 at = address % (1ull << (is_shared ? window_shift : region_shift));
  Cell* cells = is_shared ? lane.block->cells.get()
                          : launch.cells[index] - (launch.buffers[index].start >> granule);
  for (u64 i = at >> granule; i <= (at + size - 1) >> granule; ++i) {
    cells[i].stamps[0].order = errand ? by_errand : weak;
    cells[i].stamps[0].time = errand ? errand : lane.cluster->clock;
  }
}

u32 kb_enter(Thread& thread, u32 site, u32 bytes, u32 alignment, u32* previous) {
  Lane& lane = lane_of(thread);
  const u64 base = (lane.local_top + alignment - 1) / alignment * alignment;
  const bool is_deep =
      static_cast<u8*>(__builtin_frame_address(0)) < lane.fiber->stack + Fiber::stack_bytes / 4;
  if (is_deep || base + bytes > Fiber::local_bytes) fault(lane, site, "overflows its stack");
  std::memset(lane.fiber->local() + base, 0xff, bytes);
  *previous = lane.local_top;
  lane.local_top = base + bytes;
  return base;
}

void kb_leave(Thread& thread, u32 previous) { lane_of(thread).local_top = previous; }

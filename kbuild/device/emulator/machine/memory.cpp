// Loads, stores and atomics, with the checks for bounds, alignment and undefined reads.
#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace {

bool is_silent_store(const void* value, const u8* data, u32 size) {
  return value && std::memcmp(value, data, size) == 0;
}

bool touches_gap(const MemoryRange& buffer, u64 at, u32 size) {
  return buffer.written && std::memchr(buffer.written + at, gap_flag, size);
}

// Reports each run of bytes whose flag is 0.
void report_unwritten_bytes(const Access& access, const u8* is_written) {
  for (u32 first = 0, end; first < access.size; first = end + 1) {
    for (end = first; end < access.size && !is_written[end];) ++end;
    if (end == first) continue;
    access.part = access.address + first;
    access.part_size = end - first;
    report_undefined_read(access, Finding::undefined_value, "which nothing has written");
  }
}

// Locks a buffer's shadow cell, if the launch has more than one host thread.
class CellLock {
 public:
  CellLock(const Access& access, ShadowCell& cell)
      : launch_lock_(access.lane.cluster->launch->mutex, std::defer_lock) {
    const Lane& lane = access.lane;
    if (lane.cluster->launch->host_threads <= 1) return;
    // A search of the lane's clock takes the launch's mutex. To avoid a deadlock, take that first.
    if (lane.clock || access.is_in_async_proxy) launch_lock_.lock();
    while (cell.is_locked.exchange(true, std::memory_order_acquire)) {
    }
    cell_ = &cell;
  }
  ~CellLock() {
    if (cell_) cell_->is_locked.store(false, std::memory_order_release);
  }

 private:
  std::unique_lock<std::recursive_mutex> launch_lock_;
  ShadowCell* cell_ = nullptr;
};

[[noreturn]] void report_read_only(const Access& access, const MemoryRange& buffer) {
  if (buffer.protection == Protection::constant) access_fault(access, "which is constant memory");
  access_fault(access, format_text("and so has changed its input %s; if it should, mark it `inout`",
                                   buffer.name));
}

u8* check_buffer_access(const Access& access, const void* value) {
  const Launch& launch = *access.lane.cluster->launch;
  const u64 index = access.region() - first_buffer_region;
  if (index >= launch.buffer_count) out_of_bounds(access);
  const MemoryRange& buffer = launch.buffers[index];
  const u64 at = access.offset() - buffer.start;
  if (buffer.reach) *buffer.reach = std::max(*buffer.reach, at + access.size);
  if (at >= buffer.size || at + access.size > buffer.size) out_of_bounds(access);
  if (buffer.is_hollow)
    return static_cast<u8*>(std::memset(access.lane.cluster->launch->hollow_bytes, 0, access.size));
  u8* data = buffer.data + at;

  if (launch.site_counts && access.is_counted && buffer.protection != Protection::constant)
    count_access(access.lane, access.site, access.address, access.size);
  if (access.lane.may_overlap && buffer.is_speculative)
    if (u8* bytes = speculative_bytes(access)) return bytes;
  if (access.lane.may_overlap && buffer.protection != Protection::constant)
    check_overlap_with_caller(access);
  if (buffer.protection != Protection::writable) {
    if (access.kind & writes) report_read_only(access, buffer);
    return data;
  }

  if ((access.kind & writes) && touches_gap(buffer, at, access.size))
    access_fault(access, "and so into a gap between its elements");
  if (access.lane.may_overlap) check_overlap(access, index);
  const bool is_defined = !buffer.written || !std::memchr(buffer.written + at, 0, access.size);
  const Epoch epoch = epoch_of(access);
  const u64 first = access.offset() >> launch.global_granule_shift;
  const u64 last = (access.offset() + access.size - 1) >> launch.global_granule_shift;
  for (u64 granule = first; granule <= last; ++granule) {
    ShadowCell& cell = buffer_cell(launch, index, granule);
    access.check_granule(granule, launch.global_granule_shift);
    const CellLock lock(access, cell);
    if (access.is_in_async_proxy) check_proxy_fence(access, cell);
    check_and_record(access, cell, epoch, is_defined && is_silent_store(value, data, access.size));
    if (value && granule == last) std::memcpy(data, value, access.size);
  }
  if (!is_defined) {
    if (access.kind & reads) report_unwritten_bytes(access, buffer.written + at);
    if (access.kind & writes) std::memset(buffer.written + at, 1, access.size);
  }
  return data;
}

// Returns whether this cluster has written the granule. A Block is reused for later clusters, so
// this also forgets the accesses that earlier ones left in the cell.
bool refresh_shared_cell(ShadowCell& cell, const Cluster& cluster) {
  bool is_defined = false;
  for (Epoch& epoch : cell.epochs) {
    if (epoch.cluster != cluster.id) epoch = {};
    is_defined |= epoch.is_write;
  }
  return is_defined;
}

u8* check_shared_access(const Access& access, const void* value) {
  Lane& lane = access.lane;
  Cluster& cluster = *lane.cluster;
  const Launch& launch = *cluster.launch;
  const u64 rank = block_rank_of(access.address);
  const u64 first_byte = offset_in_window(access.address);
  const u64 last_byte = first_byte + access.size - 1;
  const std::vector<u8>& is_allocated = launch.is_shared_allocated;
  if (rank >= cluster.blocks.size() || last_byte >= is_allocated.size() ||
      !is_allocated[first_byte] || !is_allocated[last_byte])
    out_of_bounds(access);

  Block& block = cluster.blocks[rank];
  const Epoch epoch = epoch_of(access);
  if (&block != lane.block) {
    if (!block.live_threads)
      access_fault(access, format_text("in block %llu of its cluster, which has ended", rank));
    block.remote_access = epoch;
    block.remote_access_site = access.site;
  }
  if (launch.site_counts && access.is_counted)
    count_access(lane, access.site, access.address, access.size);

  u8* data = &block.shared[first_byte];
  const u32 shift = launch.shared_granule_shift;
  const u64 first = first_byte >> shift;
  const u64 end = (last_byte >> shift) + 1;
  const u32 recorded = record_plain_reads(access, &block.shadow[first], end - first, epoch);
  for (u64 granule = first + recorded; granule < end; ++granule) {
    ShadowCell& cell = block.shadow[granule];
    access.check_granule(granule, shift);
    const bool is_defined = refresh_shared_cell(cell, cluster);
    if (!is_defined && (access.kind & reads))
      report_undefined_read(
          access, Finding::undefined_value,
          "which nothing has written yet: a write is missing, or a barrier after it");
    if (is_defined && access.is_in_async_proxy) check_proxy_fence(access, cell);
    check_and_record(access, cell, epoch, is_defined && is_silent_store(value, data, access.size));
  }
  if (value) std::memcpy(data, value, access.size);
  return data;
}

// Gives the most common sizes a copy that the compiler can inline.
KB_INLINE void copy_bytes(void* to, const void* from, u32 size) {
  if (size == 4)
    std::memcpy(to, from, 4);
  else if (size == 16)
    std::memcpy(to, from, 16);
  else
    std::memcpy(to, from, size);
}

// The fast path for the two most common kinds of weak access: a read of an input, and an access to
// memory that no other thread has touched. It returns null for the rest, and for every fault.
KB_INLINE u8* try_fast_access(Lane& lane, u32 site, u64 address, u32 size, u32 order,
                              bool is_write) {
  const Launch& launch = *lane.cluster->launch;
  const u64 index = region_of(address) - first_buffer_region;
  const u64 offset = offset_in_region(address);
  if (index >= launch.buffer_count || (address & (size - 1)) || launch.site_counts) return nullptr;
  const MemoryRange& buffer = launch.buffers[index];
  const u64 at = offset - buffer.start;
  if (at >= buffer.size || at + size > buffer.size || buffer.is_hollow) return nullptr;
  if (lane.may_overlap || (buffer.reach && *buffer.reach < at + size)) return nullptr;
  __builtin_prefetch(buffer.data + at + 256);  // Later lanes usually go on from here.
  if (buffer.protection != Protection::writable) return is_write ? nullptr : buffer.data + at;

  if (launch.tracks_values) return nullptr;
  if (launch.host_threads > 1) return nullptr;
  if (buffer.written && std::memchr(buffer.written + at, 0, size)) return nullptr;
  if (is_write && touches_gap(buffer, at, size)) return nullptr;
  const u32 shift = launch.global_granule_shift;
  ShadowCell* const first = &buffer_cell(launch, index, offset >> shift);
  __builtin_prefetch(first + 16, 1);
  ShadowCell* const end = first + ((size - 1) >> shift) + 1;
  const Epoch mine = weak_epoch(lane, lane.cluster->time, is_write);
  for (const ShadowCell* cell = first; cell != end; ++cell) {
#pragma GCC unroll 3
    for (const Epoch other : cell->epochs) {
      if (!other.cluster) continue;
      if (other.is_write && (order & non_coherent)) return nullptr;
      if (other.cluster != mine.cluster || other.thread != mine.thread || other.order != weak)
        return nullptr;
    }
  }
  const int slot = is_write ? ShadowCell::last_write : ShadowCell::latest_access;
  for (ShadowCell* cell = first; cell != end; ++cell) {
    cell->epochs[slot] = mine;
    cell->sites[slot] = cell_site(site);
  }
  return buffer.data + at;
}

// Returns the strong write by another thread whose value a strong load gets, if there is one. An
// atomic needs none, since it takes that write's place in the shadow cell.
Epoch write_seen_by(const Access& access) {
  if (access.kind != reads) return {};
  const Lane& lane = access.lane;
  const Launch& launch = *lane.cluster->launch;
  const u64 index = access.region() - first_buffer_region;
  Epoch write{};
  if (access.region() == shared_region) {
    const Block& block = lane.cluster->blocks[block_rank_of(access.address)];
    write =
        latest_write(block.shadow[offset_in_window(access.address) >> launch.shared_granule_shift]);
  } else if (index < launch.buffer_count && launch.shadows[index]) {
    write =
        latest_write(buffer_cell(launch, index, access.offset() >> launch.global_granule_shift));
  }
  return (write.order & strong) && !trivially_happens_before(write, lane) ? write : Epoch{};
}

// A lane that reads the same value from the same address again is spinning, so let others run.
void yield_if_spinning(const Access& access, u64 value) {
  Lane& lane = access.lane;
  const u64 hash = (access.address * 0x9e3779b97f4a7c15) ^ value;
  if (hash == lane.recent_polls[0] || hash == lane.recent_polls[1])
    yield(lane, access.site, /*is_polling=*/true);
  lane.recent_polls[1] = lane.recent_polls[0];
  lane.recent_polls[0] = hash;
}

// Makes an atomic or volatile access, which can synchronise threads. If it reads, `old` receives
// the value. `update` is then called with the memory's bytes.
template <class Update>
void strong_access(const Access& access, void* old, Update update) {
  Lane& lane = access.lane;
  u64 value_read = 0;
  {
    const std::lock_guard guard(lane.cluster->launch->mutex);
    // An atomic is ordered after what it acquires, such as a plain store that reset its counter.
    if (access.kind == (reads | writes)) observe(access, {});
    u8* data = check_access(access);
    if (access.kind == reads) observe(access, write_seen_by(access));
    if (old) {
      std::memcpy(old, data, access.size);
      std::memcpy(&value_read, data, std::min(access.size, 8u));
    }
    update(data);
    // An atomic that changes nothing publishes nothing, since no thread can tell that it happened.
    const bool may_be_polling = old && std::memcmp(old, data, access.size) == 0;
    if (!may_be_polling) return publish(access);
  }
  yield_if_spinning(access, value_read);
}

u8* check_untracked_access(const Access& access, const void* value, u32 alignment) {
  if (!alignment) alignment = access.size;
  if (access.address & (alignment - 1))
    misaligned(access, format_text("the address must be a multiple of %u", alignment));
  if (access.region() >= first_buffer_region) return check_buffer_access(access, value);
  if (access.region() == shared_region) return check_shared_access(access, value);

  Lane& lane = access.lane;
  const u64 end = access.offset() + access.size;
  if (access.region() == param_region && access.kind == reads &&
      end <= lane.cluster->launch->param_bytes)
    return const_cast<u8*>(lane.params) + access.offset();
  if (access.region() != local_region) out_of_bounds(access);
  if (end > lane.local_top)
    access_fault(access, format_text("which is out of bounds: past the end of its %u bytes",
                                     lane.local_top));
  u8* data = lane.fiber->local_memory() + access.offset();
  u8* is_written = lane.fiber->is_local_written() + access.offset();
  if (access.kind & reads && std::memchr(is_written, 0, access.size))
    report_unwritten_bytes(access, is_written);
  if (access.kind & writes) std::memset(is_written, 1, access.size);
  if (value) std::memcpy(data, value, access.size);
  return data;
}

}  // namespace

u8* check_access(const Access& access, const void* value, u32 alignment) {
  u8* data = check_untracked_access(access, value, alignment);
  return access.lane.cluster->launch->tracks_values ? track_access(access, value, data) : data;
}

void kb_load(Thread& thread, u32 site, u64 address, void* to, u32 size, u32 order) {
  Lane& lane = lane_of(thread);
  if (order & strong) {
    strong_access({lane, site, address, size, order, reads}, to, [](u8*) {});
    return;
  }
  const u8* data = try_fast_access(lane, site, address, size, order, /*is_write=*/false);
  if (!data) data = check_access({lane, site, address, size, order, reads});
  copy_bytes(to, data, size);
}

void kb_store(Thread& thread, u32 site, u64 address, const void* from, u32 size, u32 order) {
  Lane& lane = lane_of(thread);
  if (order != weak) {
    strong_access({lane, site, address, size, order, writes}, nullptr,
                  [&](u8* data) { std::memcpy(data, from, size); });
  } else if (u8* data = try_fast_access(lane, site, address, size, weak, /*is_write=*/true)) {
    copy_bytes(data, from, size);
  } else {
    check_access({lane, site, address, size, weak, writes}, from);
  }
}

void kb_atomic(Thread& thread, u32 site, u64 address, void* old, u32 size, u32 order,
               void (*update)(void*, const void*), const void* operands) {
  strong_access({lane_of(thread), site, address, size, order, reads | writes}, old,
                [&](u8* data) { update(data, operands); });
}

void complete_write(Lane& lane, u64 address, u32 size, u32 async_op) {
  const Launch& launch = *lane.cluster->launch;
  const bool is_shared = region_of(address) == shared_region;
  const u32 shift = is_shared ? launch.shared_granule_shift : launch.global_granule_shift;
  const u64 offset = is_shared ? offset_in_window(address) : offset_in_region(address);
  const u64 buffer_index = region_of(address) - first_buffer_region;
  if (!is_shared && !launch.shadows[buffer_index]) return;
  for (u64 granule = offset >> shift; granule <= (offset + size - 1) >> shift; ++granule) {
    ShadowCell& cell =
        is_shared ? lane.block->shadow[granule] : buffer_cell(launch, buffer_index, granule);
    Epoch& write = cell.epochs[ShadowCell::last_write];
    write.order = async_op ? async_order : weak;
    write.time = async_op ? async_op : lane.cluster->time;
  }
}

u32 kb_push_frame(Thread& thread, u32 site, u32 bytes, u32 alignment, u32* previous_top) {
  Lane& lane = lane_of(thread);
  const u64 base = (lane.local_top + alignment - 1) / alignment * alignment;
  const u8* host_frame = static_cast<u8*>(__builtin_frame_address(0));
  const bool is_host_stack_low = host_frame < lane.fiber->stack + Fiber::stack_bytes / 4;
  if (is_host_stack_low || base + bytes > Fiber::local_bytes)
    fault(lane, site, "overflows its stack");
  std::memset(lane.fiber->local_memory() + base, 0xff, bytes);
  std::memset(lane.fiber->is_local_written() + base, 0, bytes);
  *previous_top = lane.local_top;
  lane.local_top = base + bytes;
  return base;
}

void kb_pop_frame(Thread& thread, u32 previous_top) { lane_of(thread).local_top = previous_top; }

// Asynchronous copies: cp.async, st.async, and the bulk and tensor copies of TMA.
//
// A copy reads its source when it is issued. Its delay shows only in shadow memory, where its
// epochs make any access a race until the thread is ordered after a wait for the copy.
#include <algorithm>
#include <cstring>

#include "hopper.hpp"
#include "machine.hpp"

namespace {

constexpr u32 chunk_bytes = 16;
constexpr char bulk_reduction[] = "a bulk reduction";

// The CPU device's own form of a CUtensorMap, as tensor_map_bytes() in execute.py packs it.
// The first axis is the contiguous one.
struct TensorMap {
  u64 address;
  u64 sizes[5];
  u64 strides[5];  // In bytes.
  u32 box[5];
  u32 axes;
  u32 element_size;
  u32 swizzle_bytes;
  u32 magic;
  u32 data_type;  // A CUtensorMapDataType.
};
constexpr u32 tensor_map_magic = 0x70616d74;  // "tmap"

// A bulk copy is made as a list of 16-byte chunks.
struct Chunk {
  u64 shared;  // The target of a load, or the source of a store.
  u64 other;   // The other end, usually in global memory. It is 0 outside a tensor's bounds.
};

// Returns the same shared address in the block with this rank, as mapa does.
u64 map_to_block(u64 address, u32 rank) {
  return shared_base + (u64(rank) << window_shift) + offset_in_window(address);
}

void count_bulk_copy(Lane& lane, u32 site, const std::vector<Chunk>& chunks) {
  if (!lane.cluster->launch->site_counts) return;
  SiteCounts& counts = lane.cluster->launch->site_counts[site];
  u64 bytes = 0;
  u64 previous_sector = 0;
  for (const Chunk& chunk : chunks) {
    if (region_of(chunk.other) < first_buffer_region) continue;
    bytes += chunk_bytes;
    const u64 sector = chunk.other / sector_bytes;
    if (sector != previous_sector) ++counts.sectors;
    previous_sector = sector;
  }
  if (bytes) ++counts.global_requests;
  counts.global_bytes += bytes;
  counts.ideal_sectors += (bytes + sector_bytes - 1) / sector_bytes;
}

void load_into_block(Lane& lane, u32 site, const std::vector<Chunk>& chunks, u64 mbarrier,
                     u32 rank) {
  mbarrier = map_to_block(mbarrier, rank);
  const u32 op = start_async_op_on_mbarrier(lane, site, mbarrier, "a bulk copy");
  for (const Chunk& chunk : chunks) {
    u8 data[chunk_bytes] = {};  // TMA fills what is outside a tensor with zeros.
    if (chunk.other) {
      // An AsyncOp is known only in its cluster, so a read of global memory counts as the lane's.
      const u32 reader = region_of(chunk.other) == shared_region ? op : 0;
      const Access read = async_proxy_access(lane, site, chunk.other, chunk_bytes, reads, reader);
      std::memcpy(data, check_access(read), chunk_bytes);
    }
    const u64 target = map_to_block(chunk.shared, rank);
    const Access write = async_proxy_access(lane, site, target, chunk_bytes, writes, op);
    std::memcpy(check_access(write), data, chunk_bytes);
  }
  complete_tx(lane, site, mbarrier, chunks.size() * chunk_bytes);
}

void check_same_block(Lane& lane, u32 site, u64 target, u64 mbarrier) {
  if (block_rank_of(mbarrier) != block_rank_of(target))
    fault(lane, site, "copies to one block of its cluster, but signals an mbarrier in another");
}

void bulk_load(Lane& lane, u32 site, const std::vector<Chunk>& chunks, u64 mbarrier,
               u32 multicast_mask) {
  if (chunks.empty()) return;
  count_bulk_copy(lane, site, chunks);
  u32 ranks = multicast_mask;
  if (!multicast_mask) {
    check_same_block(lane, site, chunks[0].shared, mbarrier);
    ranks = 1u << block_rank_of(mbarrier);
  }
  for (; ranks; ranks &= ranks - 1)
    load_into_block(lane, site, chunks, mbarrier, __builtin_ctz(ranks));
}

// Reductions into shared memory are atomic, so they do not race with each other. This makes an
// earlier one of the chunk count as the lane's own write, which the new one then replaces.
void adopt_earlier_reduction(Lane& lane, u64 address) {
  Cluster& cluster = *lane.cluster;
  const Launch& launch = *cluster.launch;
  const u64 offset = offset_in_window(address);
  if (block_rank_of(address) >= cluster.blocks.size() ||
      offset + chunk_bytes > launch.is_shared_allocated.size())
    return;  // The access reports this.
  Block& block = cluster.blocks[block_rank_of(address)];
  for (u64 at = offset; at < offset + chunk_bytes; at += 1 << launch.shared_granule_shift) {
    Epoch& write = block.shadow[at >> launch.shared_granule_shift].epochs[ShadowCell::last_write];
    if (write.cluster == cluster.id && write.order == async_order &&
        cluster.async_op(write.time).description == bulk_reduction)
      write = weak_epoch(lane, cluster.time, /*is_write=*/true);
  }
}

void reduce_into_block(Lane& lane, u32 site, const std::vector<Chunk>& chunks, u64 mbarrier,
                       BulkReduction reduce) {
  if (chunks.empty()) return;
  check_same_block(lane, site, chunks[0].shared, mbarrier);
  note_writer(lane, site, Writer::bulk_copy);
  const u32 op = start_async_op_on_mbarrier(lane, site, mbarrier, bulk_reduction);
  for (const Chunk& chunk : chunks) {
    const Access read = async_proxy_access(lane, site, chunk.other, chunk_bytes, reads, op);
    const u8* data = check_access(read);
    adopt_earlier_reduction(lane, chunk.shared);
    const Access update =
        async_proxy_access(lane, site, chunk.shared, chunk_bytes, reads | writes, op);
    reduce(check_access(update), data);
  }
  complete_tx(lane, site, mbarrier, chunks.size() * chunk_bytes);
}

// Each element's reduction is a relaxed atomic whose scope is the device.
void reduce_into_global(Lane& lane, u32 site, u64 address, const u8* data, BulkReduction reduce) {
  const std::lock_guard guard(lane.cluster->launch->mutex);
  const Access update =
      async_proxy_access(lane, site, address, chunk_bytes, reads | writes, in_flight, strong);
  reduce(check_access(update), data);
}

// Marks the lane's bulk stores to a chunk of global memory as done now. Other threads' reductions
// may be in the same shadow cells, and stay in flight.
void complete_store(Lane& lane, u64 address) {
  Launch& launch = *lane.cluster->launch;
  const std::lock_guard guard(launch.mutex);
  const u64 index = region_of(address) - first_buffer_region;
  const u32 shift = launch.global_granule_shift;
  const u64 first = offset_in_region(address) >> shift;
  for (u64 granule = first; granule < first + (chunk_bytes >> shift); ++granule) {
    for (Epoch& epoch : buffer_cell(launch, index, granule).epochs) {
      if (epoch.cluster == lane.cluster->id && epoch.thread == lane.index &&
          epoch.time == in_flight)
        epoch.time = lane.cluster->time;
    }
  }
}

// `reduce` is null for a plain copy.
void bulk_store(Lane& lane, u32 site, const std::vector<Chunk>& chunks, BulkReduction reduce) {
  count_bulk_copy(lane, site, chunks);
  const u32 op = start_async_op(lane, {reduce ? bulk_reduction : "a bulk copy"});
  note_writer(lane, site, Writer::bulk_copy);
  BulkStore store{site, lane.bulk_groups, op};
  for (const Chunk& chunk : chunks) {
    if (!chunk.other) continue;
    const Access read = async_proxy_access(lane, site, chunk.shared, chunk_bytes, reads, op);
    const u8* data = check_access(read);
    if (reduce) {
      reduce_into_global(lane, site, chunk.other, data, reduce);
    } else {
      const Access write =
          async_proxy_access(lane, site, chunk.other, chunk_bytes, writes, in_flight);
      std::memcpy(check_access(write), data, chunk_bytes);
    }
    store.targets.push_back(chunk.other);
  }
  lane.bulk_stores.push_back(std::move(store));
}

void copy_chunks(Lane& lane, u32 site, const std::vector<Chunk>& chunks, u64 mbarrier,
                 u32 multicast_mask) {
  if (mbarrier)
    bulk_load(lane, site, chunks, mbarrier, multicast_mask);
  else
    bulk_store(lane, site, chunks, /*reduce=*/nullptr);
}

std::vector<Chunk> chunks_of_range(Lane& lane, u32 site, u64 to, u64 from, u32 size, bool is_load) {
  if (size % chunk_bytes || size >= (1 << 20))
    fault(lane, site,
          format_text("makes a bulk copy of %u bytes, but the size must be a multiple of 16 that "
                      "fits in shared memory",
                      size));
  if (!to || !from) fault(lane, site, "makes a bulk copy to or from a null pointer");
  const u64 shared = is_load ? to : from;
  const u64 other = is_load ? from : to;
  std::vector<Chunk> chunks;
  for (u32 at = 0; at < size; at += chunk_bytes) chunks.push_back({shared + at, other + at});
  return chunks;
}

void check_box(Lane& lane, u32 site, const TensorMap& map, u64 shared, const s32* coordinates,
               u32 axes, bool is_load) {
  if (map.axes != axes)
    fault(lane, site,
          format_text("gives %u coordinate(s) for a tensor map of %u axes", axes, map.axes));
  if (shared % 128)
    misaligned(hardware_access(lane, site, shared, chunk_bytes, is_load ? writes : reads),
               "a box in shared memory must start on a multiple of 128 bytes");
  if (s64(coordinates[0]) * map.element_size % chunk_bytes)
    fault(lane, site,
          format_text("starts a box at column %d, whose offset is not a multiple of 16 bytes",
                      coordinates[0]));
  if (!is_load && *std::min_element(coordinates, coordinates + axes) < 0)
    fault(lane, site, "stores a box at a negative coordinate, which TMA allows only for loads");
}

std::vector<Chunk> chunks_of_box(const TensorMap& map, u64 shared, const s32* coordinates) {
  const u32 box_row_bytes = map.box[0] * map.element_size;
  const u64 tensor_row_bytes = map.sizes[0] * map.element_size;
  u64 rows = 1;
  for (u32 axis = 1; axis < map.axes; ++axis) rows *= map.box[axis];
  rows = std::min<u64>(rows, 1 << 16);  // More would not fit in shared memory anyway.

  // A negative position wraps around to a large one, and so is outside the tensor too.
  std::vector<Chunk> chunks;
  for (u64 row = 0; row < rows; ++row) {
    u64 row_address = map.address;
    bool is_row_inside = true;
    u64 outer_index = row;
    for (u32 axis = 1; axis < map.axes; ++axis) {
      const u64 position = coordinates[axis] + s64(outer_index % map.box[axis]);
      is_row_inside &= position < map.sizes[axis];
      row_address += position * map.strides[axis];
      outer_index /= map.box[axis];
    }
    for (u32 byte = 0; byte < box_row_bytes; byte += chunk_bytes) {
      const u64 offset = s64(coordinates[0]) * map.element_size + byte;
      const bool is_inside = is_row_inside && offset < tensor_row_bytes;
      chunks.push_back({swizzled(shared + row * box_row_bytes + byte, map.swizzle_bytes),
                        is_inside ? row_address + offset : 0});
    }
  }
  return chunks;
}

TensorMap read_tensor_map(Lane& lane, u32 site, u64 address) {
  if (region_of(address) == local_region)
    fault(lane, site,
          "uses a copy of a tensor map in local memory: declare it `const __grid_constant__`");
  const Access read = hardware_access(lane, site, address, sizeof(TensorMap), reads);
  const auto map = read_as<TensorMap>(check_access(read, nullptr, /*alignment=*/64));
  if (map.magic != tensor_map_magic)
    fault(lane, site,
          "uses a tensor map that is not set: check that its `when` in the recipe is true for "
          "this case");
  return map;
}

// Writes the data of the lane's cp.asyncs in the groups below `end_group`, and forgets them.
// The writes are done now, or else when `async_op` is.
void complete_copies(Lane& lane, u32 end_group, u32 async_op) {
  auto copy = lane.copies.begin();
  for (; copy != lane.copies.end() && copy->group < end_group; ++copy) {
    std::memcpy(&lane.block->shared[offset_in_window(copy->to)], copy->data, copy->size);
    complete_write(lane, copy->to, copy->size, async_op);
  }
  lane.copies.erase(lane.copies.begin(), copy);
}

}  // namespace

void kb_cp_async(Thread& thread, u32 site, u64 to, u64 from, u32 size, u32 source_size) {
  Lane& lane = lane_of(thread);
  if (source_size > size)
    fault(lane, site,
          format_text("copies %u bytes with cp.async, but gives the larger source size %u", size,
                      source_size));
  note_writer(lane, site, Writer::cp_async);
  AsyncCopy copy{to, site, size, lane.copy_groups, {}};
  if (source_size) {
    const Access read{lane, site, from, source_size, weak, reads};
    std::memcpy(copy.data, check_access(read, nullptr, /*alignment=*/size), source_size);
  }
  check_access({lane, site, to, size, weak, writes, /*is_counted=*/true, in_flight});
  lane.copies.push_back(copy);
}

void kb_cp_async_commit(Thread& thread) { ++lane_of(thread).copy_groups; }

void kb_cp_async_wait(Thread& thread, u32 pending_groups) {
  Lane& lane = lane_of(thread);
  if (lane.copy_groups >= pending_groups)
    complete_copies(lane, lane.copy_groups - pending_groups, /*async_op=*/0);
}

// Without .noinc, the instruction adds one to the pending count before it arrives, so the two
// cancel out.
void kb_cp_async_arrive(Thread& thread, u32 site, u64 mbarrier, bool is_noinc) {
  Lane& lane = lane_of(thread);
  const u32 op = start_async_op_on_mbarrier(lane, site, mbarrier, "a cp.async");
  complete_copies(lane, /*end_group=*/~0u, op);
  complete_tx(lane, site, mbarrier, 0);
  if (is_noinc)
    kb_mbarrier_arrive(thread, site, mbarrier, /*count=*/1, /*tx_bytes=*/0, /*drops=*/false,
                       /*is_relaxed=*/false);
}

void kb_st_async(Thread& thread, u32 site, u64 to, const void* from, u32 size, u64 mbarrier) {
  Lane& lane = lane_of(thread);
  const u32 op = start_async_op_on_mbarrier(lane, site, mbarrier, "an st.async");
  std::memcpy(check_access(hardware_access(lane, site, to, size, writes, op)), from, size);
  complete_tx(lane, site, mbarrier, size);
}

void kb_bulk_copy(Thread& thread, u32 site, u64 to, u64 from, u32 size, u64 mbarrier,
                  u32 multicast_mask) {
  Lane& lane = lane_of(thread);
  const std::vector<Chunk> chunks = chunks_of_range(lane, site, to, from, size, mbarrier != 0);
  copy_chunks(lane, site, chunks, mbarrier, multicast_mask);
}

void kb_bulk_reduce(Thread& thread, u32 site, u64 to, u64 from, u32 size, u64 mbarrier,
                    BulkReduction reduce) {
  Lane& lane = lane_of(thread);
  const std::vector<Chunk> chunks = chunks_of_range(lane, site, to, from, size, mbarrier != 0);
  if (mbarrier)
    reduce_into_block(lane, site, chunks, mbarrier, reduce);
  else
    bulk_store(lane, site, chunks, reduce);
}

void kb_tensor_copy(Thread& thread, u32 site, u64 shared, u64 map_address, const s32* coordinates,
                    u32 axes, u64 mbarrier, u32 multicast_mask) {
  Lane& lane = lane_of(thread);
  const TensorMap map = read_tensor_map(lane, site, map_address);
  check_box(lane, site, map, shared, coordinates, axes, /*is_load=*/mbarrier != 0);
  const std::vector<Chunk> chunks = chunks_of_box(map, shared, coordinates);
  copy_chunks(lane, site, chunks, mbarrier, multicast_mask);
}

void kb_tensor_reduce(Thread& thread, u32 site, u64 shared, u64 map_address, const s32* coordinates,
                      u32 axes, const TensorReductions& reductions) {
  Lane& lane = lane_of(thread);
  const TensorMap map = read_tensor_map(lane, site, map_address);
  check_box(lane, site, map, shared, coordinates, axes, /*is_load=*/false);
  if (map.data_type >= tensor_data_types || !reductions[map.data_type])
    fault(lane, site, "reduces into a tensor whose element type this operation does not take");
  bulk_store(lane, site, chunks_of_box(map, shared, coordinates), reductions[map.data_type]);
}

void kb_bulk_commit(Thread& thread) { ++lane_of(thread).bulk_groups; }

void kb_bulk_wait(Thread& thread, u32 pending_groups, bool only_for_reads) {
  Lane& lane = lane_of(thread);
  auto store = lane.bulk_stores.begin();
  for (; store != lane.bulk_stores.end(); ++store) {
    if (store->group + pending_groups >= lane.bulk_groups) break;
    if (store->async_op) {
      record_wait(lane, store->async_op);
      store->async_op = 0;
    }
    if (only_for_reads) continue;
    for (const u64 address : store->targets) complete_store(lane, address);
  }
  if (!only_for_reads) lane.bulk_stores.erase(lane.bulk_stores.begin(), store);
}

void check_copies_at_exit(Lane& lane) {
  for (const BulkStore& store : lane.bulk_stores) {
    if (store.async_op && !store.targets.empty())
      fault(lane, store.site,
            "ends while this bulk copy may still be reading its block's shared memory: it needs a "
            "cp.async.bulk.wait_group");
  }
  lane.copies.clear();
  lane.bulk_stores.clear();
}

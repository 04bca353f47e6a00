// wmma.load and wmma.store. A wmma.mma is translated to mma.sync instructions, as ptxas does.
#pragma once

#include "warp.hpp"

// Says which elements of a matrix a lane's fragment holds.
//
// A fragment is a list of blocks. A block has 8 lines, each of which is part of a row or of a
// column. Four lanes share a line, and each of them has `run` neighbouring elements of it.
struct WmmaLayout {
  struct Block {
    u32 first_line;
    u32 first_element;
  };
  u32 element_bytes;
  u32 run;
  bool are_lines_contiguous;  // Otherwise the stride separates the elements of a line.
  u32 alignment;              // The hardware needs this of the address, and of the stride in bytes.
  u32 block_count;
  Block blocks[8];
};

// A lane's record: where it says that the matrix is.
struct WmmaPlace {
  u64 address;
  u32 stride;  // In elements.
  bool is_uniform = true;
};

inline void compare_wmma_places(void* const* records, u32 members) {
  const WmmaPlace& first = record_of<WmmaPlace>(records, 0);
  KB_FOR_EACH_LANE(lane, members) {
    WmmaPlace& mine = record_of<WmmaPlace>(records, lane);
    mine.is_uniform = mine.address == first.address && mine.stride == first.stride;
  }
}

// Calls `access(address, offset, size)` for each piece of the lane's fragment. The offset is that
// of the piece in the fragment's registers.
template <class Access>
void access_wmma_fragment(Thread& t, u32 site, const WmmaLayout& layout, WmmaPlace place,
                          Access access) {
  kb_warp_sync(t, site, full_mask, WarpSync::whole_warp, compare_wmma_places, &place);
  if (!place.is_uniform)
    kb_trap(t, site,
            "gives wmma an address or a stride that differs from that of its warp's lane 0");
  const u64 size = layout.element_bytes;
  const u64 pitch = place.stride * size;
  if ((place.address | pitch) % layout.alignment)
    kb_misaligned(t, site,
                  "gives wmma a matrix which is misaligned: its address must be a multiple of 32 "
                  "bytes, and its stride a multiple of 16 bytes");
  for (u32 b = 0; b < layout.block_count; ++b) {
    const u64 line = layout.blocks[b].first_line + t.laneid / 4;
    const u64 element = layout.blocks[b].first_element + t.laneid % 4 * layout.run;
    const u32 offset = b * layout.run * size;
    if (layout.are_lines_contiguous) {
      access(place.address + line * pitch + element * size, offset, layout.run * size);
      continue;
    }
    for (u32 i = 0; i < layout.run; ++i)
      access(place.address + (element + i) * pitch + line * size, offset + i * size, size);
  }
  // The warp moves the matrix as one, so no lane goes on before the others are done.
  kb_warp_sync(t, site, full_mask, WarpSync::whole_warp, nullptr, nullptr);
}

inline void wmma_load(Thread& t, u32 site, const WmmaLayout& layout, u64 matrix, u32 stride,
                      void* registers) {
  access_wmma_fragment(t, site, layout, {matrix, stride}, [&](u64 address, u32 offset, u32 size) {
    kb_load(t, site, address, static_cast<u8*>(registers) + offset, size, weak);
  });
}

inline void wmma_store(Thread& t, u32 site, const WmmaLayout& layout, u64 matrix, u32 stride,
                       const void* registers) {
  access_wmma_fragment(t, site, layout, {matrix, stride}, [&](u64 address, u32 offset, u32 size) {
    kb_store(t, site, address, static_cast<const u8*>(registers) + offset, size, weak);
  });
}

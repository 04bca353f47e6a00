// The data with which undefined_values.cpp tracks undefined values.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "request.hpp"

// The undefined bits of some bytes. An origin is a number in Tracker::origins, counted from 1.
struct ByteTaints {
  static constexpr u32 size = 32;  // The widest load or store.
  bool has_any = false;
  u8 bits[size] = {};
  u32 origins[size] = {};  // One means nothing unless its byte has undefined bits.

  void set(u32 index, u8 undefined_bits, u32 origin) {
    bits[index] = undefined_bits;
    origins[index] = origin;
    has_any |= undefined_bits != 0;
  }
  // Replaces the taints of `count` bytes from `index` on with those of `from` from `first` on.
  void copy(u32 index, const ByteTaints& from, u32 first, u32 count) {
    if (!has_any && !from.has_any) return;
    std::copy_n(from.bits + first, count, bits + index);
    std::copy_n(from.origins + first, count, origins + index);
    has_any = read_as<u128>(bits) || read_as<u128>(bits + 16);
  }
  void clear() {
    if (has_any) std::fill_n(bits, size, 0);
    has_any = false;
  }
};

// Memory's taints. They are kept by host address, in lines, and only where a line has had any.
class MemoryTaints {
 public:
  bool is_empty() const { return lines_.empty(); }

  // Returns the line that holds an address. If there is none, it adds one or else returns null.
  ByteTaints* line_at(u64 address, bool may_add) {
    const u64 number = address / page_bytes;
    RecentPage& recent = recent_pages_[number % recent_pages_.size()];
    if (recent.number != number) {
      const auto found = pages_.find(number);
      recent = {number, found == pages_.end() ? nullptr : &found->second};
    }
    if (!recent.page && !may_add) return nullptr;
    if (!recent.page) recent.page = &pages_[number];
    ByteTaints*& line = (*recent.page)[address % page_bytes / ByteTaints::size];
    if (!line && may_add) line = &lines_.emplace_back();
    return line;
  }

 private:
  static constexpr u64 page_bytes = 4096;
  using Page = std::array<ByteTaints*, page_bytes / ByteTaints::size>;
  struct RecentPage {
    u64 number = 0;
    Page* page = nullptr;
  };

  std::deque<ByteTaints> lines_;
  std::unordered_map<u64, Page> pages_;
  std::array<RecentPage, 256> recent_pages_;
};

// The fault to report if an undefined value is used. Few are, so its message is written only then.
struct Origin {
  Finding finding;
  u32 launch;
  u32 site;
  u32 other_site;
  u32 cluster;
  u32 thread;
  u32 reason;  // The end of the message, as an index into Tracker::reasons.
  // The access. Its size is 0 if the value did not come from memory.
  u32 kind;
  u32 size;
  u64 address;
};

// A race may show only at a write that comes after the read. The run is then made again, in the
// same order, and the reads at that site and address between these two times are undefined.
struct RacingReads {
  u32 first_time;
  u32 last_time;
  u32 writer;  // This thread's own reads do not race.
  u32 origin;
};
using RacingReadKey = std::tuple<u32, u32, u32, u64>;  // The launch, cluster, site and granule.

struct Tracker {
  MemoryTaints memory;
  std::vector<Origin> origins;
  std::vector<std::string> reasons;
  std::unordered_map<u64, u32> last_origins;  // For each pair of sites, once `origins` is full.
  std::map<RacingReadKey, std::vector<RacingReads>> racing_reads;
  u64 old_racing_reads = 0;  // How many the earlier tries of this run found.
  u64 new_racing_reads = 0;
  u8 matrix_bytes[ByteTaints::size];  // What a matrix instruction reads in place of memory.
};

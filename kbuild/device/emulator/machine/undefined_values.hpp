// The data with which undefined_values.cpp tracks undefined values.
#pragma once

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
  u32 origins[size] = {};

  void set(u32 index, u8 undefined_bits, u32 origin) {
    bits[index] = undefined_bits;
    origins[index] = origin;
    has_any |= undefined_bits != 0;
  }
  void clear() {
    if (has_any) *this = {};
  }
};

// The fault to report if an undefined value is used.
struct Origin {
  Finding finding;
  u32 launch;
  u32 site;
  u32 other_site;
  std::string message;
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
  std::unordered_map<u64, ByteTaints> memory;
  std::vector<Origin> origins;
  std::unordered_map<u64, u32> latest_origins;  // For each pair of sites.
  std::map<RacingReadKey, std::vector<RacingReads>> racing_reads;
  u64 old_racing_reads = 0;  // How many the earlier tries of this run found.
  u64 new_racing_reads = 0;
  u8 matrix_bytes[ByteTaints::size];  // What a matrix instruction reads in place of memory.
};

// What translated kernels pass to the machine for WGMMA, and for bulk copies that reduce.
#pragma once

#include "floating.hpp"

// Combines 16 bytes of a bulk copy's source into its target.
using BulkReduction = void (*)(u8* target, const u8* source);

template <class T, auto Operation>
void reduce_chunk(u8* target, const u8* source) {
  for (u32 at = 0; at < 16; at += sizeof(T))
    write_as<T>(target + at, Operation(read_as<T>(target + at), read_as<T>(source + at)));
}

// One operation for each CUtensorMapDataType. It is null for a type that the operation lacks.
constexpr u32 tensor_data_types = 10;
using TensorReductions = BulkReduction[tensor_data_types];

extern "C" {

// wgmma.cpp. It reports what wgmma_registers.py has found, once a thread reaches that wgmma.
void kb_wgmma_hazard(Thread&, u32 site, const char* what, bool is_warning);

// async_copies.cpp. The other arguments are those of kb_bulk_copy and kb_tensor_copy.
void kb_bulk_reduce(Thread&, u32 site, u64 to, u64 from, u32 size, u64 mbarrier, BulkReduction);
void kb_tensor_reduce(Thread&, u32 site, u64 shared, u64 map_address, const s32* coordinates,
                      u32 axes, const TensorReductions&);
}

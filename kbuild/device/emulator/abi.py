"""The structures of machine/request.hpp, for ctypes. That header describes their fields."""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum

NO_SITE = 2**32 - 1
# The fields of SiteCounts, which are also keys in the JSON of `bench`.
SITE_COUNTS = (
    "global_requests",
    "global_bytes",
    "sectors",
    "ideal_sectors",
    "shared_requests",
    "bank_conflicts",
    "barriers",
)
WAIVED, USED_WAIVERS, WARNED = range(3)  # The fields of SiteFindings.


class MemoryRange(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("written", c_void_p),
        ("reach", c_void_p),
        ("start", c_uint64),
        ("size", c_uint64),
        ("element_size", c_uint32),
        ("protection", c_uint32),
        ("is_hollow", c_uint32),
        ("is_output", c_uint32),
        ("is_speculative", c_uint32),
    )


class LaunchStatus(IntEnum):
    DONE = 0
    FAULT = 1
    UNSUPPORTED = 2
    OVER_BUDGET = 3
    TOO_LARGE = 4
    TIME_LIMIT = 5
    NEEDS_TRACKING = 6
    WRAPPED_OFFSET = 7
    MISALIGNED = 8
    NULL_POINTER = 9
    PARTIAL_WARP = 10


class LaunchResult(Structure):
    _fields_ = (
        ("status", c_uint32),
        ("site", c_uint32),
        ("other_site", c_uint32),
        ("message", c_char * 1024),
        ("finding", c_uint32),
        ("origin_launch", c_uint32),
        ("use_site", c_uint32),
        ("use", c_char * 512),
    )


Warn = CFUNCTYPE(None, POINTER(LaunchResult))


class LaunchRequest(Structure):
    _fields_ = (
        ("history", c_void_p),
        ("kernel", c_void_p),
        ("params", c_void_p),
        ("buffers", c_void_p),
        ("shared_arrays", c_void_p),
        ("basic_block_hits", c_void_p),
        ("basic_block_sizes", c_void_p),
        ("branch_ways", c_void_p),
        ("site_findings", c_void_p),
        ("warn", Warn),
        ("site_counts", c_void_p),
        ("instruction_budget", c_uint64),
        ("workspace", c_uint64),
        ("order_seed", c_uint64),
        ("only_cluster", c_uint64),
        ("time_limit", c_double),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("param_bytes", c_uint32),
        ("buffer_count", c_uint32),
        ("shared_array_count", c_uint32),
        ("basic_block_count", c_uint32),
        ("branch_way_count", c_uint32),
        ("dynamic_shared_bytes", c_uint32),
        ("global_granule_shift", c_uint32),
        ("shared_granule_shift", c_uint32),
        ("host_threads", c_uint32),
        ("sms", c_uint32),
        ("max_resident_clusters", c_uint32),
        ("tracks_values", c_uint32),
        ("defers_races", c_uint32),
        ("overlaps", c_uint32),
        ("keeps_shadows", c_uint32),
    )

"""Write a call's tables to global memory, in stream order.

A copy from the host would read the host's memory at each replay of a graph, and memsets take a call
of the driver for every four bytes. So a small kernel does it, with the table as its parameter.
"""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_void_p

from . import driver
from .rounding import cdiv

WORD_BYTES = 8  # a table is written in whole words, for which its memory has room
THREADS = 128
CHUNK_BYTES = THREADS * WORD_BYTES  # the most that one launch of WRITE_WORDS takes
WRITE_WORDS = "kbuild_write_words"  # to[i] = words[i]
WRITE_STEPS = "kbuild_write_steps"  # to[i] = first + i * step

# The driver compiles this for the card. A C library carries the same text.
PTX = f""".version 7.0
.target sm_80
.address_size 64

.visible .entry {WRITE_WORDS}(.param .u64 to, .param .u64 count,
                              .param .align 8 .b8 words[{CHUNK_BYTES}])
{{
  .reg .pred %past;
  .reg .u32 %thread;
  .reg .u64 %i, %count, %from, %to, %word;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %i, %thread;
  ld.param.u64 %count, [count];
  setp.ge.u64 %past, %i, %count;
  @%past ret;
  mov.u64 %from, words;
  mad.lo.u64 %from, %i, {WORD_BYTES}, %from;
  ld.param.u64 %word, [%from];
  ld.param.u64 %to, [to];
  mad.lo.u64 %to, %i, {WORD_BYTES}, %to;
  st.u64 [%to], %word;
  ret;
}}

.visible .entry {WRITE_STEPS}(.param .u64 to, .param .u64 count,
                              .param .u64 first, .param .u64 step)
{{
  .reg .pred %past;
  .reg .u32 %thread, %block;
  .reg .u64 %i, %count, %first, %step, %to, %word;
  mov.u32 %thread, %tid.x;
  mov.u32 %block, %ctaid.x;
  cvt.u64.u32 %i, %thread;
  mad.wide.u32 %i, %block, {THREADS}, %i;
  ld.param.u64 %count, [count];
  setp.ge.u64 %past, %i, %count;
  @%past ret;
  ld.param.u64 %first, [first];
  ld.param.u64 %step, [step];
  mad.lo.u64 %word, %i, %step, %first;
  ld.param.u64 %to, [to];
  mad.lo.u64 %to, %i, {WORD_BYTES}, %to;
  st.u64 [%to], %word;
  ret;
}}
"""
_IMAGE = PTX.encode()
_CONFIG = struct.Struct("<" + driver.LAUNCH_CONFIG_FORMAT)


def load(gpu: driver.Gpu) -> tuple[c_void_p, c_void_p]:
    """Return the functions for `write_bytes` and for `write_steps`."""
    module = gpu.module(_IMAGE)
    return c_void_p(module.function(WRITE_WORDS)), c_void_p(module.function(WRITE_STEPS))


def write_bytes(function: c_void_p, address: int, data: bytes, stream: int) -> None:
    for start in range(0, len(data), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        count = len(chunk) // WORD_BYTES
        words = chunk.ljust(CHUNK_BYTES, b"\0")
        _launch(function, count, stream, _word(address + start), _word(count), words)


def write_steps(
    function: c_void_p, address: int, count: int, first: int, step: int, stream: int
) -> None:
    _launch(function, count, stream, *map(_word, (address, count, first, step)))


def _word(value: int) -> bytes:
    return value.to_bytes(WORD_BYTES, "little")


def _launch(function: c_void_p, count: int, stream: int, *arguments: bytes) -> None:
    blocks = cdiv(count, THREADS)
    config = _CONFIG.pack(blocks, 1, 1, THREADS, 1, 1, 0, stream, 0, 0)
    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    driver.call("cuLaunchKernelEx", config, function, pointers, None)

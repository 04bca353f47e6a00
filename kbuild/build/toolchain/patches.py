"""Changes made to the PTX before it is assembled, so that they need no edit to the source."""

from __future__ import annotations

import re

from kbuild.build.ptx.entries import find_kernel, parameter_lists

RECORD_WORDS = 3  # A block's trace record has three 64-bit words: its start, its end and its SM.

# No register is kept between the two timestamps, so each computes the record's address anew.
_ADDRESS = """
.reg .b32 kb_a, kb_b; .reg .b64 kb_at, kb_more, kb_now; .reg .pred kb_p;
mov.u32 kb_a, %ctaid.z; mov.u32 kb_b, %nctaid.y; mul.lo.u32 kb_a, kb_a, kb_b;
mov.u32 kb_b, %ctaid.y; add.u32 kb_a, kb_a, kb_b;
mov.u32 kb_b, %nctaid.x; mul.wide.u32 kb_at, kb_a, kb_b;
mov.u32 kb_a, %ctaid.x; cvt.u64.u32 kb_more, kb_a; add.u64 kb_at, kb_at, kb_more;
ld.param.u64 kb_more, [kbuild_trace]; cvta.to.global.u64 kb_more, kb_more;
mad.lo.u64 kb_at, kb_at, 24, kb_more;
"""
_START = f"""{{{_ADDRESS}
mov.u32 kb_a, %tid.x; mov.u32 kb_b, %tid.y; or.b32 kb_a, kb_a, kb_b;
mov.u32 kb_b, %tid.z; or.b32 kb_a, kb_a, kb_b; setp.eq.u32 kb_p, kb_a, 0;
@kb_p mov.u64 kb_now, %globaltimer; @kb_p st.global.u64 [kb_at], kb_now;
@kb_p mov.u32 kb_a, %smid; @kb_p st.global.u32 [kb_at+16], kb_a;
}}"""
# Threads may return at different times, so the first of each group that does raises the end.
_END = f"""{{{_ADDRESS}
activemask.b32 kb_a; mov.u32 kb_b, %lanemask_lt; and.b32 kb_a, kb_a, kb_b;
setp.eq.u32 kb_p, kb_a, 0;
@kb_p mov.u64 kb_now, %globaltimer; @kb_p red.global.max.u64 [kb_at+8], kb_now;
}}"""


def with_bounds(ptx: str, symbol: str, threads: int, blocks: int) -> str:
    """Give a kernel __launch_bounds__(threads, blocks), in place of any that it has.

    If `blocks` is 0, the second bound is left out.
    """
    kernel = find_kernel(ptx, symbol)
    assert kernel
    directives = re.sub(r"\.(maxntid|minnctapersm)[\d\s,]+", "", ptx[kernel.directives]).rstrip()
    directives += f"\n.maxntid {threads}, 1, 1\n"
    if blocks:
        directives += f".minnctapersm {blocks}\n"
    return _replaced(ptx, kernel.directives, directives)


def with_trace(ptx: str, symbol: str) -> str:
    """Make each block of a kernel record when and where it ran.

    The kernel gets one more parameter, which points to zeroed memory for the records.
    """
    kernel = find_kernel(ptx, symbol)
    assert kernel
    body = kernel.body
    # Every return jumps to the closing timestamp. Comments are matched so that they are skipped.
    code = re.sub(
        r"(//[^\n]*)|(?<![\w$%.])(?:ret|exit)(?:\.uni)?\s*;",
        lambda match: match[1] or "bra kbuild_trace_end;",
        ptx[body],
    )
    ptx = _replaced(ptx, body, f"\n{_START}{code}kbuild_trace_end:\n{_END}\nret;\n")
    for place in reversed(parameter_lists(ptx, symbol)):
        parameters = ptx[place].rstrip()
        if parameters:
            parameters += ",\n"
        ptx = _replaced(ptx, place, f"{parameters}\t.param .u64 kbuild_trace\n")
    return ptx


def _replaced(text: str, place: slice, new: str) -> str:
    return text[: place.start] + new + text[place.stop :]

"""Changes made to the PTX before it is assembled, so that they need no edit to the source."""

from __future__ import annotations

import re

TRACE_VERSION = 1
RECORD_WORDS = 3  # of 64 bits, for each block: its start, its end and its SM

# Nothing stays in a register between the two stamps, so each works out its record's address.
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


def _entry(ptx: str, symbol: str) -> tuple[re.Match[str], int]:
    """A kernel's head, with its parameters and its directives as groups; and where it ends."""
    head = re.search(rf"\.entry {re.escape(symbol)}\s*\(([^)]*)\)([^{{;]*)\{{", ptx)
    assert head
    depth = 1
    for brace in re.compile(r"//[^\n]*|[{}]").finditer(ptx, head.end()):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return head, brace.start()
    raise AssertionError("the compiler closes every kernel")


def with_bounds(ptx: str, symbol: str, threads: int, blocks: int) -> str:
    """As __launch_bounds__(threads, blocks), in place of any that the kernel has. 0 leaves out."""
    head, _ = _entry(ptx, symbol)
    kept = re.sub(r"\.(maxntid|minnctapersm)[\d\s,]+", "", head[2])
    added = f".maxntid {threads}, 1, 1\n" + f".minnctapersm {blocks}\n" * bool(blocks)
    return f"{ptx[: head.start(2)]}{kept.rstrip()}\n{added}{ptx[head.end(2) :]}"


def with_trace(ptx: str, symbol: str) -> str:
    """The kernel with one more parameter: zeroed memory for a record of each block."""
    head, end = _entry(ptx, symbol)

    def leave(match: re.Match[str]) -> str:
        return f"{match[1]}bra kbuild_trace_end;" if match[1] is not None else match[0]

    returns = r"//[^\n]*|(?<![\w$%.])()(?:ret|exit)(?:\.uni)?\s*;"
    body = re.sub(returns, leave, ptx[head.end() : end])
    ptx = f"{ptx[: head.end()]}\n{_START}{body}kbuild_trace_end:\n{_END}\nret;\n{ptx[end:]}"

    def extend(match: re.Match[str]) -> str:
        parameters = filter(None, (match[2].rstrip(), "\t.param .u64 kbuild_trace\n"))
        return match[1] + ",\n".join(parameters)

    # In its prototype too, if it has one.
    return re.sub(rf"(\.entry {re.escape(symbol)}\s*\()([^)]*)", extend, ptx)

"""The instruction forms that are compared, by family."""

import itertools
from dataclasses import dataclass, replace

from kbuild.build.ptx.syntax import TYPE_BITS


@dataclass(frozen=True)
class Form:
    name: str
    code: str  # %0... are the results, then the sources; CELL and TILE are addresses to use
    results: tuple
    sources: tuple  # each a type, or a kind of operand that operands.py knows
    relative: float = 0  # the error that the PTX ISA allows an approximate instruction
    absolute: float = 0
    domain: float = 0  # the magnitude up to which it promises anything


def spell(pattern):
    """`a.{b,c}{,.d}` as a shell would expand it."""
    parts = pattern.replace("}", "{").split("{")
    choices = (part.split(",") if i % 2 else [part] for i, part in enumerate(parts))
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def plain(pattern, signature, **error):
    """In `signature`, the result and then each source: T is the last type, D the one before it."""
    for name in spell(pattern):
        types = [word for word in name.split(".") if word in TYPE_BITS]
        wide = f"{types[-1][0]}{2 * TYPE_BITS[types[-1]]}"
        meanings = {"T": types[-1], "D": types[0], "W": wide}
        kinds = [meanings.get(word, word) for word in signature.split()]
        operands = ", ".join(f"%{i}" for i in range(len(kinds)))
        yield Form(name, f"{name} {operands};", (kinds[0],), tuple(kinds[1:]), **error)


def custom(pattern, code, results, sources):
    """`code` has OP for the instruction, and two predicates p and q."""
    for name in spell(pattern):
        kind = next((word for word in reversed(name.split(".")) if word in TYPE_BITS), "")
        kinds = [
            tuple(kind if word == "T" else word for word in side.split())
            for side in (results, sources)
        ]
        text = code.replace("OP", name).replace("BITS", str(TYPE_BITS.get(kind)))
        yield Form(name, f"{{ .reg .pred p, q; {text} }}", *kinds)


INTS, MODES, WHOLE = "{s16,u16,s32,u32,s64,u64}", "{rn,rz,rm,rp}", "{rni,rzi,rmi,rpi}"
HALVES, BOTH = "{f16,f16x2}", "selp.u32 %0, 1, 0, p; @q add.u32 %0, %0, 2;"
TESTS = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"


def integer():
    yield from plain("{add,sub,mul.lo,mul.hi,min,max,div,rem}." + INTS, "T T T")
    yield from plain("{add.sat,sub.sat,min.relu,max.relu}.s32", "T T T")
    yield from plain("{add,min,max}.{s16x2,u16x2}", "T T T")
    yield from plain("{mad.lo,mad.hi,sad}." + INTS, "T T T T")
    yield from plain("mad.hi.sat.s32", "T T T T")
    yield from plain("mul.wide.{s16,u16,s32,u32}", "W T T")
    yield from plain("mad.wide.{s16,u16,s32,u32}", "W T T W")
    yield from plain("mul24.{lo,hi}.{s32,u32}", "T T T")
    yield from plain("mad24.{lo,hi}.{s32,u32}", "T T T T")
    yield from plain("{neg,abs}.{s16,s32,s64}", "T T")
    yield from plain("{and,or,xor}.{b16,b32,b64}", "T T T")
    yield from plain("{not,cnot}.{b16,b32,b64}", "T T")
    yield from plain("{popc,clz}.{b32,b64}", "u32 T")
    yield from plain("brev.{b32,b64}", "T T")
    yield from plain("bfind{,.shiftamt}.{s32,u32,s64,u64}", "u32 T")
    yield from plain("shl.{b16,b32,b64}", "T T count")
    yield from plain("shr." + INTS, "T T count")
    yield from plain("shf.{l,r}.{clamp,wrap}.b32", "T T T count")
    yield from plain("bfe.{s32,u32,s64,u64}", "T T count count")
    yield from plain("bfi.{b32,b64}", "T T T count count")
    yield from plain("szext.{clamp,wrap}.{s32,u32}", "T T count")
    yield from plain("bmsk.{clamp,wrap}.b32", "T count count")
    yield from plain("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}", "T T T T")
    yield from plain("{dp4a,dp2a.lo,dp2a.hi}.{s32,u32}.{s32,u32}", "T T T T")
    yield from plain("slct.b32.{s32,f32}", "D D D T")
    yield from plain("set.{lt,eq}.{u32,f32}.{s32,u64}", "D T T")
    yield from custom(
        "lop3.b32", "OP %0, %2, %3, %4, 0x6a; OP %1, %2, %3, %4, 0xb1;", "T T", "T T T"
    )
    yield from custom("setp.{eq,ne,lt,le,gt,ge}." + INTS, f"OP p|q, %1, %2; {BOTH}", "u32", "T T")
    yield from custom(
        "setp.lt.{and,or,xor}.s32",
        f"setp.gt.s32 q, %3, 0; OP p|q, %1, %2, !q; {BOTH}",
        "u32",
        "T T T",
    )
    for op, then, kind in itertools.product(("add", "sub"), ("add", "sub"), ("u32", "s64")):
        chain = f"OP %0, %3, %4; {then}c.cc.{kind} %1, %4, %5; {then}c.{kind} %2, 0, 0;"
        for form in custom(f"{op}.cc.{kind}", chain, "T T T", "T T T"):
            yield replace(form, name=f"{form.name}, {then}c")
    yield from custom(
        "mad.lo.cc.u32", "OP %0, %2, %3, %4; madc.hi.u32 %1, %2, %3, %4;", "T T", "T T T"
    )


def floating():
    yield from plain("{add,sub,mul}." + MODES + "{.f32,.ftz.f32,.sat.f32,.f64}", "T T T")
    yield from plain("fma." + MODES + "{.f32,.ftz.f32,.sat.f32,.f64}", "T T T T")
    yield from plain("div." + MODES + "{.f32,.ftz.f32,.f64}", "T T T")
    yield from plain("{sqrt,rcp}." + MODES + "{.f32,.ftz.f32,.f64}", "T T")
    yield from plain("{min,max}{.f32,.ftz.f32,.NaN.f32,.xorsign.abs.f32,.f64}", "T T T")
    yield from plain("{neg,abs}{.f32,.ftz.f32,.f64}", "T T")
    yield from plain("copysign.{f32,f64}", "T T T")
    yield from custom(
        "setp." + TESTS + "{.f32,.ftz.f32,.f64}", f"OP p|q, %1, %2; {BOTH}", "u32", "T T"
    )
    classes = "{finite,infinite,number,notanumber,normal,subnormal}"
    yield from custom(
        "testp." + classes + ".{f32,f64}", "OP p, %1; selp.u32 %0, 1, 0, p;", "u32", "T"
    )


def approximate():
    yield from plain("{rcp,sqrt}.approx{,.ftz}.f32", "T T", relative=2**-23)
    yield from plain("rsqrt.approx{,.ftz}.f32", "T T", relative=2**-22.9)
    yield from plain("div.{approx,full}{,.ftz}.f32", "T T T", relative=2**-22)
    yield from plain("ex2.approx{,.ftz}.f32", "T T", relative=2**-22)
    yield from plain("lg2.approx{,.ftz}.f32", "T T", relative=2**-22, absolute=2**-22)
    yield from plain("{sin,cos}.approx{,.ftz}.f32", "T T", absolute=2**-20.5, domain=6.28)
    yield from plain("tanh.approx.f32", "T T", relative=2**-11)
    yield from plain("tanh.approx.f16", "T T", absolute=2**-10.987)
    yield from plain("tanh.approx.bf16", "T T", absolute=2**-8)
    yield from plain("ex2.approx.f16", "T T", relative=2**-9.9)
    yield from plain("ex2.approx.ftz.bf16", "T T", relative=2**-7)
    # The ISA states no error for these, only that they work on 20 bits of the fraction.
    yield from plain("{rcp,rsqrt}.approx.ftz.f64", "T T", relative=2**-19)
    yield from plain("rsqrt.approx.f64", "T T", relative=2**-19)


def half():
    yield from plain("{add,sub,mul}.rn{,.ftz,.sat}." + HALVES, "T T T")
    yield from plain("{add,sub,mul}.rn.{bf16,bf16x2}", "T T T")
    yield from plain("fma.rn{,.ftz,.sat,.relu}." + HALVES, "T T T T")
    yield from plain("fma.rn{,.relu}.{bf16,bf16x2}", "T T T T")
    yield from plain("{min,max}{,.NaN,.xorsign.abs}.{f16,f16x2,bf16,bf16x2}", "T T T")
    yield from plain("{neg,abs}.{f16,f16x2,bf16,bf16x2}", "T T")
    yield from plain("set.{lt,neu}.{f16.f16,f16x2.f16x2,u32.f16x2,bf16x2.bf16x2}", "D T T")
    yield from custom(
        "setp." + TESTS + ".{f16,bf16}", "OP p, %1, %2; selp.u32 %0, 1, 0, p;", "u32", "T T"
    )
    yield from custom("setp.{lt,equ}.{f16x2,bf16x2}", f"OP p|q, %1, %2; {BOTH}", "u32", "T T")


def convert():
    every = "{s8,u8,s16,u16,s32,u32,s64,u64}"
    yield from plain(f"cvt.{every}.{every}", "D T")
    yield from plain("cvt.sat.{s8,u8,s16,u16,u32}.{s32,s64}", "D T")
    yield from plain("cvt.sat.s32.{u32,u64,s64}", "D T")
    yield from plain(f"cvt.{WHOLE}.{INTS}.{{f32,f64,f16}}", "D T")
    yield from plain("cvt.rzi.{s8.f32,u8.f32,ftz.s32.f32,s32.bf16,u64.bf16}", "D T")
    yield from plain(f"cvt.{MODES}.{{f16,bf16,f32,f64}}.{{s16,s32,u32,s64,u64}}", "D T")
    yield from plain(f"cvt.{WHOLE}.{{f32.f32,ftz.f32.f32,f64.f64,f16.f16,bf16.bf16}}", "D T")
    yield from plain(
        f"cvt.{MODES}.{{f32.f64,ftz.f32.f64,f16.f32,f16.f64,bf16.f32,bf16.f64}}", "D T"
    )
    yield from plain(
        "cvt.{f64.f32,ftz.f64.f32,f32.f16,f64.f16,f32.bf16,sat.f32.f32,ftz.f32.f32}", "D T"
    )
    yield from plain("cvt.rn.{f16.bf16,bf16.f16}", "D T")
    yield from plain("cvt.{rn,rz}.{relu,satfinite}.{f16,bf16}.f32", "D T")
    yield from plain("cvt.{rn,rz}{,.relu}.{f16x2,bf16x2}.f32", "D T T")
    yield from plain("cvt.{rna,rn,rz}.tf32.f32", "D T")
    yield from plain("cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32", "D T T")
    yield from plain("cvt.rn.{satfinite.e4m3x2.f16x2,f16x2.e4m3x2,f16x2.e5m2x2}", "D T")


def warp():
    flag = "selp.u32 %1, 1, 0, p;"
    halves = "{ .reg .u32 m; mov.u32 m, %%laneid; setp.lt.u32 q, m, 16; selp.u32 m, 0xffff, 0xffff0000, q;"
    yield from custom(
        "shfl.sync.{up,down,bfly,idx}.b32",
        f"OP %0|p, %2, %3, %4, -1; {flag}",
        "T u32",
        "T count u32",
    )
    test = "setp.gt.s32 q, %1, 0;"
    yield from custom(
        "vote.sync.{all,any,uni}.pred", f"{test} OP p, !q, -1; selp.u32 %0, 1, 0, p;", "u32", "s32"
    )
    yield from custom("vote.sync.ballot.b32", f"{halves} {test} OP %0, q, m; }}", "T", "s32")
    yield from custom("match.any.sync.{b32,b64}", "OP %0, %1, -1;", "u32", "T")
    yield from custom("match.all.sync.{b32,b64}", f"OP %0|p, %2, -1; {flag}", "u32 u32", "T")
    reductions = "{add.s32,min.s32,min.u32,max.s32,max.u32,and.b32,or.b32,xor.b32}"
    yield from custom(
        "redux.sync." + reductions, f"{halves} OP %0, %2, m; OP %1, %3, -1; }}", "T T", "T T"
    )
    yield from custom("bar.red.popc.u32", f"{test} OP %0, 0, q;", "T", "s32")
    yield from custom(
        "bar.red.{and,or}.pred", f"{test} OP p, 0, q; selp.u32 %0, 1, 0, p;", "u32", "s32"
    )
    yield from custom("activemask.b32", "OP %0;", "T", "")
    for special in spell("{laneid,lanemask_eq,lanemask_lt,lanemask_le,lanemask_gt,lanemask_ge}"):
        yield Form(special, f"mov.u32 %0, %%{special};", ("u32",), ())
    for count, turn in itertools.product((1, 2, 4), ("", ".trans")):
        form, registers = (
            f"sync.aligned.m8n8.x{count}{turn}.shared.b16",
            ", ".join(f"%{i}" for i in range(count)),
        )
        fill = "bar.warp.sync -1; st.shared.v4.b32 [TILE], {%4, %5, %6, %7}; bar.warp.sync -1;"
        clear = "mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;"
        kinds = " ".join(["noise"] * 4)
        yield from custom(
            f"ldmatrix.{form}", f"{clear} {fill} OP {{{registers}}}, [TILE];", "u32 " * 4, kinds
        )
        stored = ", ".join(f"%{4 + i}" for i in range(count))
        read = "bar.warp.sync -1; ld.shared.v4.b32 {%0, %1, %2, %3}, [TILE];"
        yield from custom(
            f"stmatrix.{form}", f"{fill} OP [TILE], {{{stored}}}; {read}", "u32 " * 4, kinds
        )


def atomic():
    operations = "{add.u32,add.u64,add.f32,add.f64,min.s32,max.u32,min.s64,max.u64,inc.u32,dec.u32,and.b32,or.b64,xor.b32,exch.b64,add.noftz.f16,add.noftz.bf16x2}"
    for space, place in (("global", "CELL"), ("shared", "TILE")):
        before, after = f"st.{space}.bBITS [{place}], %2;", f"ld.{space}.bBITS %1, [{place}];"
        yield from custom(
            f"atom.{space}.{operations}", f"{before} OP %0, [{place}], %3; {after}", "T T", "T T"
        )
        yield from custom(
            f"atom.{space}.cas.{{b16,b32,b64}}",
            f"{before} OP %0, [{place}], %3, %4; {after}",
            "T T",
            "T T T",
        )


def matrix():
    shapes = [
        ("m16n8k8", "f16", "f32 f16", 2, 1), ("m16n8k16", "f16", "f32 f16", 4, 2),
        ("m16n8k8", "bf16", "f32", 2, 1), ("m16n8k16", "bf16", "f32", 4, 2),
        ("m16n8k4", "tf32", "f32", 2, 1), ("m16n8k8", "tf32", "f32", 4, 2),
        ("m8n8k4", "f64", "f64", 1, 1), ("m16n8k4", "f64", "f64", 2, 1),
        ("m16n8k8", "f64", "f64", 4, 2), ("m16n8k16", "f64", "f64", 8, 4),
        ("m8n8k16", "s8", "s32", 1, 1), ("m16n8k16", "u8", "s32", 2, 1), ("m16n8k32", "s8", "s32", 4, 2),
    ]  # fmt: skip
    for shape, kind, totals, a, b in shapes:
        for total in totals.split():
            c = 2 if total == "f16" or shape.startswith("m8") else 4
            numbers = itertools.count()
            lists = ", ".join(
                "{" + ", ".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in (c, a, b, c)
            )
            held = {"f16": "f16x2", "bf16": "bf16x2", "tf32": "f32", "s8": "u32", "u8": "u32"}
            factor, addend = held.get(kind, kind), held.get(total, total)
            name = f"mma.sync.aligned.{shape}.row.col.{total}.{kind}.{kind}.{total}"
            yield Form(
                name,
                f"{name} {lists};",
                (addend,) * c,
                (f"tame {factor}",) * (a + b) + (f"tame {addend}",) * c,
            )


FAMILIES = {
    family.__name__: list(family())
    for family in (integer, floating, approximate, half, convert, warp, atomic, matrix)
}

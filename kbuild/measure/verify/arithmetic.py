"""How precisely a kernel computes, as far as its PTX shows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import Instruction
from kbuild.measure.verify.data_flow import DataFlow
from kbuild.plan.plan import Buffer, Plan
from kbuild.runtime.dtypes import DTYPES, DType

_F32 = DTYPES["f32"]
_FLOATS = {
    **{name: DTYPES[name] for name in ("f16", "bf16", "f32", "f64")},
    **{name: DTYPES[f"f8{name}"] for name in ("e4m3", "e5m2")},
}
_TF32_ROUNDOFF = 2.0**-10  # A tensor core drops the low bits of an operand, and does not round it.
_FP8_ACCUMULATOR_ROUNDOFF = 2.0**-14  # Products of fp8 are added with fewer bits than f32 has.
# The largest errors that the PTX ISA gives, where they are over a few units in f32's last place.
_APPROXIMATIONS = {
    r"tanh\.approx\.f32": 2.0**-11,
    r"(tanh|ex2)\.approx\.f16": 2.0**-9.9,
    r"(tanh|ex2)\.approx(\.ftz)?\.bf16": 2.0**-7,
    r"(sin|cos)\.approx": 2.0**-20.5,
    r"lg2\.approx": 2.0**-22,
}
_ROUNDING_OPERATIONS = ("add", "sub", "mul", "fma", "tanh", "ex2", "atom", "red")
_EXACT_OPERATIONS = ("mov", "selp", "neg", "abs", "min", "max", "setp", "set", "shfl")
_TENSOR_OPERATION = r"\b(?:wmma\.mma|wgmma\.mma_async|mma)\.[\w.:]+"


@dataclass(frozen=True)
class _NarrowRoundings:
    """The types narrower than f32 that a module rounds to."""

    anywhere: frozenset[DType]
    reused: frozenset[DType]  # It may go on to compute with the rounded value.
    is_lossy: bool  # It accumulates in such a type, or rounds to one in a fixed direction.


class Arithmetic:
    """With no PTX, it stands for plain arithmetic in the working precision."""

    def __init__(self, plan: Plan, ptx: str = "") -> None:
        self._plan = plan
        self._ptx = ptx

    def working_type(self, output: Buffer) -> DType:
        """Return f64 if every float is f64, and otherwise f32."""
        floats = {b.dtype for b in (*self._plan.inputs, output) if b.dtype.kind == "float"}
        return DTYPES["f64"] if floats == {DTYPES["f64"]} else _F32

    @property
    def has_exponential(self) -> bool:
        """CUDA's `expf`, `erff`, `tanhf` and `powf` have one, and `exp` has 1 / ln 2 in f64."""
        return bool(_matches(r"\b(?:ex2|tanh)\.approx|0d3FF71547652B82FE", self._ptx))

    @property
    def may_cancel_a_constant(self) -> bool:
        """Whether it may have a formula such as `1 + erf(x)`, whose error is absolute."""
        one_or_half = r"0[fF][3B]F[08]00000\b|0[dD][3B]F[EF]0{13}\b"
        return bool(self.function_error or _matches(one_or_half, self._ptx))

    @property
    def function_error(self) -> float:
        """The error of its roughest approximate function."""
        errors = (error for name, error in _APPROXIMATIONS.items() if _matches(name, self._ptx))
        return max(errors, default=0.0)

    @cached_property
    def _tensor_types(self) -> set[str]:
        return {part for op in _matches(_TENSOR_OPERATION, self._ptx) for part in op.split(".")}

    @property
    def truncation(self) -> float:
        """The roundoff of a tensor core's accumulator, or 0 if none adds floats."""
        if self._tensor_types & {"e4m3", "e5m2"}:
            return _FP8_ACCUMULATOR_ROUNDOFF
        return 2.0**-_F32.precision if self._tensor_types & {"f32", "f16"} else 0.0

    @property
    def tf32_roundoff(self) -> float:
        return _TF32_ROUNDOFF if "tf32" in self._tensor_types else 0.0

    @cached_property
    def narrow_type(self) -> DType | None:
        """The narrowest type that the kernel is entitled to keep intermediate values in.

        That is one that its buffers or its tensor cores have. A kernel that accumulates in such a
        type, or rounds to one toward zero, is entitled to none.
        """
        plan = self._plan
        found = _narrow_roundings(self._ptx)
        if found.is_lossy:
            return None
        stored = {buffer.dtype for buffer in plan.buffers.values()}
        used = set(found.reused if len(plan.launches) < 2 else found.anywhere)
        if plan.config.arch.number < 80:  # There, bf16 is rounded by integer instructions.
            used |= stored & {DTYPES["bf16"]}
        operands = {_FLOATS[name] for name in self._tensor_types & _FLOATS.keys()}
        if any(op.startswith("wmma") for op in _matches(_TENSOR_OPERATION, self._ptx)):
            operands |= found.anywhere  # For f16 operands, `wmma.mma` names only its accumulator.
        if any(dtype.is_storage_only for dtype in stored):  # fp8 is computed in 16 bits
            stored |= {DTYPES["f16"], DTYPES["bf16"]}
        return min(used & (stored | operands), key=lambda dtype: dtype.precision, default=None)


@lru_cache(maxsize=64)
def _matches(pattern: str, ptx: str) -> frozenset[str]:
    """Return the matches of a pattern that lies within one word."""
    return frozenset(match[0] for match in re.finditer(pattern, _distinct_words(ptx)))


@lru_cache(maxsize=4)
def _distinct_words(ptx: str) -> str:
    """Return each word once, which leaves far less to search."""
    return " ".join(set(ptx.split()))


@lru_cache(maxsize=4)
def _narrow_roundings(ptx: str) -> _NarrowRoundings:
    anywhere, reused, is_lossy = set(), set(), False
    has_narrow_types = _matches(r"\.(?:b?f16|e4m3|e5m2)", ptx)
    for function in parse_ptx(ptx).functions.values() if has_narrow_types else ():
        flow = DataFlow(function)
        for instruction in flow.instructions:
            if dtype := _rounds_to(instruction):
                anywhere.add(dtype)
                if "mma" in instruction.opcode or instruction.name in ("atom", "red"):
                    reused.add(dtype)
                    continue
                users = flow.users_of(instruction)
                if any(_computes_with_operand(user, flow) for user in users):
                    reused.add(dtype)
                is_directed = not {"rz", "rm", "rp"}.isdisjoint(instruction.modifiers)
                is_lossy |= is_directed or any(user is instruction for user in users)
    return _NarrowRoundings(frozenset(anywhere), frozenset(reused), is_lossy)


def _float_types(instruction: Instruction) -> list[DType]:
    names = (part.removesuffix("x2") for part in instruction.opcode.split("."))
    return [_FLOATS[name] for name in names if name in _FLOATS]


def _rounds_to(instruction: Instruction) -> DType | None:
    """Return the type narrower than f32 that an instruction rounds its result to, if any."""
    name, modifiers = instruction.name, instruction.modifiers
    types = _float_types(instruction)
    if not types or types[0].precision >= _F32.precision:
        return None
    if name == "cvt":
        is_from_integer = len(types) == 1 and re.fullmatch(r"[su](16|32|64)", modifiers[-1])
        is_narrowing = len(types) == 2 and types[0].precision < types[1].precision
        return types[0] if is_from_integer or is_narrowing else None
    is_product = re.match(_TENSOR_OPERATION, instruction.opcode)
    return types[0] if is_product or name in _ROUNDING_OPERATIONS else None


def _computes_with_operand(instruction: Instruction, flow: DataFlow) -> bool:
    """Return whether it does arithmetic, or stores to memory that the kernel may read back."""
    name = instruction.name
    if name in ("st", "stmatrix"):
        return not flow.is_final_store(instruction)
    return name not in _EXACT_OPERATIONS and bool(_float_types(instruction))

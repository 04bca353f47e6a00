"""Tell whether torch.compile is tracing the caller, without importing torch.

Ask `dynamo.has_torch() and dynamo.is_compiling()`. Dynamo must not trace a look into `sys.modules`,
since it would copy and guard all of that.
"""

from __future__ import annotations

import sys
from typing import Any

is_compiling: Any = None


def has_torch() -> bool:
    global is_compiling
    if is_compiling is None:
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        is_compiling = getattr(compiler, "is_dynamo_compiling", None)
    return is_compiling is not None


# This is all that torch.compiler.assume_constant_result does. Dynamo then runs the function.
has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]

"""PTX registers for templates: the globals `reg` and `ptx`.

A register is a C++ variable, and an instruction an `asm` statement whose operands are numbered
here. So the compiler keeps registers apart wherever it inlines or unrolls their code.
"""

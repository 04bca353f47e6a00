"""A handler for each PTX opcode. It takes an Op, and returns the C++ statements that execute it.

The statements can use `t`, which is the current Thread, and all that machine/instructions.hpp has.
"""

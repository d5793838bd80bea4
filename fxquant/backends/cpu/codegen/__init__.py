"""Writing LLVM IR from Python, and turning it into machine code."""

from fxquant.backends.cpu.codegen.builder import Builder, Variable
from fxquant.backends.cpu.codegen.values import BOOL, F32, I8, I16, I32, I64, PTR, Operand, Type, Value

__all__ = ["BOOL", "F32", "I8", "I16", "I32", "I64", "PTR", "Builder", "Operand", "Type", "Value", "Variable"]

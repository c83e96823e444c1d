"""Reads a pickle of plain values and arrays without unpickling it.

Even an unpickler that admits only numpy's classes is unsafe: a file can set an array type's flags so that
its bytes are taken for pointers, and one memo number can claim all memory. Here nothing is ever called.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcore_at.errors import InputError

_ARRAY_PARTS = (
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.numeric._frombuffer",
    "_codecs.encode",
)
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {"APPEND": 1, "BUILD": 1, "REDUCE": 2, "SETITEM": 2, "STACK_GLOBAL": 2}
_OPERANDS |= {f"TUPLE{count}": count for count in (1, 2, 3)}
_NUMBER_TYPE = re.compile(r"[<>|=](?:[iu][1248]|f[248])")


@dataclass(eq=False, repr=False)
class _Call:
    """What an unpickler would have called."""

    function: str
    arguments: tuple[Any, ...]
    state: Any = None


def read_pickled_dict(content: bytes) -> dict[str, Any]:
    """Its values are as they were pickled, but for arrays. A damaged file raises almost anything."""
    return {key: _array(value) if type(value) is _Call else value for key, value in _parse(content).items()}


def as_text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError("a name in it is not text")
    return value.decode() if isinstance(value, bytes) else value


def _parse(content: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(content):
        name = opcode.name
        is_marked = pickletools.markobject in opcode.stack_before
        first = marks.pop() if is_marked else len(stack) - _OPERANDS.get(name, 0)
        stack[first:], items = [], stack[first:]
        match name:
            case "PROTO" | "FRAME" | "READONLY_BUFFER" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "EMPTY_LIST" | "LIST":
                stack.append(items)
            case "APPEND" | "APPENDS":
                list.extend(stack[-1], items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_entries(items))
            case "SETITEM" | "SETITEMS":
                stack[-1].update(_entries(items))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_array_part(".".join(items or str(argument).split())))
            case "REDUCE":
                # Protocol 2 spells bytes as a call on Latin-1 text, which is how Python 2's arrive anyway.
                stack.append(items[1][0] if items[0] == "_codecs.encode" else _Call(*items))
            case "BUILD":
                stack[-1].state = items[0]
            case _ if name in _CONSTANTS or _LITERAL.fullmatch(name):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise InputError(f"it holds more than plain values ({name}), and data may not run code")
    return stack.pop()


def _entries(items: list[Any]) -> dict[str, Any]:
    return dict(zip(map(as_text, items[::2]), items[1::2], strict=True))


def _array_part(name: str) -> str:
    if (part := name.replace("numpy._core", "numpy.core")) not in _ARRAY_PARTS:
        raise InputError(f"it asks for {name[:100]}, and data may not run code")
    return part


def _array(call: _Call) -> np.ndarray:
    if call.function.endswith("_frombuffer"):
        content, dtype, shape, order = call.arguments
        is_fortran = order == "F"
    else:
        _, shape, dtype, is_fortran, content = call.state
    if not _NUMBER_TYPE.fullmatch(code := as_text(dtype.state[1]) + as_text(dtype.arguments[0])):
        raise InputError("it holds an array that is not of plain numbers")
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, code).reshape(shape, order="F" if is_fortran else "C")

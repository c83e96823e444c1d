"""The little of MATLAB's version 5 files that SVHN and ImageNet's devkit use.

scipy.io.loadmat would do, but one changed byte in a file can crash it, and it unpacks any amount.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastcore_at.errors import InputError

_HEADER_BYTES, _VERSION_5 = 128, b"\x00\x01IM"
_MATRIX, _COMPRESSED = 14, 15
# By element type. The last two are UTF-8 and UTF-16.
_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
_TYPES |= {16: "u1", 17: "<u2"}
_TAG = struct.Struct("<II")


class Element(NamedTuple):
    """A typed run of bytes. A matrix is a run of elements: flags, shape and name, and then its values."""

    type: int
    content: memoryview

    def array(self) -> np.ndarray:
        shape, _, parts = self._opened()
        (values,) = parts
        return values._numbers().reshape(shape, order="F")

    def text(self) -> str:
        return "".join(map(chr, self.array().ravel().tolist()))

    def records(self) -> Iterator[dict[str, "Element"]]:
        """The entries of a struct array, by field name."""
        _, _, parts = self._opened()
        width, names = next(parts)._numbers().item(), next(parts).content
        fields = [name.decode() for name in np.frombuffer(names, f"S{width}").tolist()]
        return (dict(zip(fields, entry, strict=True)) for entry in zip(*[parts] * len(fields), strict=True))

    def _numbers(self) -> np.ndarray:
        return np.frombuffer(self.content, _TYPES[self.type])

    def _opened(self) -> tuple[np.ndarray, str, Iterator["Element"]]:
        if self.type != _MATRIX:
            raise ValueError("an element is not a matrix")
        parts = _elements(self.content)
        _, shape, name = next(parts), next(parts), next(parts)
        return shape._numbers(), str(name.content, "latin1"), parts


def read_variables(content: bytes, check_size: Callable[[int], None]) -> dict[str, Element]:
    """`check_size` may refuse a number of unpacked bytes. A damaged file raises almost anything."""
    if content[_HEADER_BYTES - len(_VERSION_5) : _HEADER_BYTES] != _VERSION_5:
        raise InputError("it is not a little-endian MATLAB file of version 5 to 7. Save it with -v7.")
    variables, unpacked = {}, 0
    for element in _elements(memoryview(content)[_HEADER_BYTES:]):
        if element.type == _COMPRESSED:
            stream = zlib.decompressobj()
            kind, size = _TAG.unpack(stream.decompress(element.content, _TAG.size))
            check_size(unpacked := unpacked + size)
            # Asking for one byte more than is due reaches the checksum.
            element = Element(kind, memoryview(stream.decompress(stream.unconsumed_tail, size + 1)))
            if not stream.eof:
                raise ValueError("a variable is not of the size that it claims")
        variables[element._opened()[1]] = element
    return variables


def _elements(content: memoryview) -> Iterator[Element]:
    at = 0
    while at < len(content):
        kind, size = _TAG.unpack_from(content, at)
        if kind >> 16:
            # Up to four bytes share the tag's eight with their size.
            kind, size, start, at = kind & 0xFFFF, kind >> 16, at + 4, at + _TAG.size
        else:
            start = at + _TAG.size
            at = start + size + (0 if kind == _COMPRESSED else -size % 8)
        if start + size > min(at, len(content)):
            raise ValueError("it ends in the middle of a variable")
        yield Element(kind, content[start : start + size])

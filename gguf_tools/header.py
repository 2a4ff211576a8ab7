"""Reads one GGUF header from any stream, stepping over the vocabulary. The layout is in ggml/include/gguf.h."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gguf_tools import limits
from gguf_tools.errors import InputError
from gguf_tools.sniff import not_gguf

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
STRING, ARRAY = 8, 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct's codes

_KEPT_ITEMS = 4096  # an array this short may hold a value per layer
_KEPT_ITEMS_IN_ALL = 2**18
_KEPT_STRING_BYTES = 2**20
_FIRST_READ = 2**16
_LARGEST_READ = 2**22  # also the most that is ever read beyond the header


class Metadata(dict[str, object]):
    """Decoded values, with what is needed to write them again.

    The engine insists on each key's exact type, which a Python int forgets. So `encoded` keeps every value as the
    file had it, apart from the tokenizer's. `lengths` has the size of each array or string that was stepped over.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoded: dict[str, bytes] = {}
        self.lengths: dict[str, int] = {}


class UInt64(int):
    """A generated value that the engine insists on reading as 64 bits, however small it is."""


class TensorInfo(NamedTuple):
    """One row of the tensor table."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, object] = field(repr=False)
    tensor_infos: tuple[TensorInfo, ...] = field(repr=False)
    length: int = 0  # in bytes, without the padding before the data
    alignment: int = DEFAULT_ALIGNMENT
    version: int = 3
    big_endian: bool = False
    nested: bool = False  # it has arrays of arrays, which the format allows and the engine does not

    @property
    def data_start(self) -> int:
        return padded(self.length, self.alignment)


def padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def read_header(read: Callable[[int], bytes], name: str) -> Header:
    """`read(n)` gives up to n more bytes, and none at the end. `name` is for messages."""
    return _Reader(read, name).header()


def read_leading_keys(read: Callable[[int], bytes], name: str) -> tuple[Metadata, int]:
    """Return the keys that come before the vocabulary, which is nearly all of a header, and the number of tensors."""
    reader = _Reader(read, name)
    _, tensors, keys = reader.counts()
    return reader.metadata(keys, stop_at="tokenizer.ggml.tokens"), tensors


class _Skipped(NamedTuple):
    length: int


class _Reader:
    def __init__(self, read: Callable[[int], bytes], name: str) -> None:
        self.read = read
        self.name = name
        self.data = bytearray()
        self.at = 0
        self.order = "<"
        self.kept_items = 0
        self.inner_arrays = 0

    def counts(self) -> tuple[int, int, int]:
        """Return the format's version, the number of tensors and the number of keys."""
        if not self.fill(len(MAGIC)) or not self.data.startswith(MAGIC):
            self.fill(512)
            raise not_gguf(self.name, bytes(self.data[:512]))
        self.at = len(MAGIC)
        version = self.version()
        tensors = self.count("a tensor count", limits.TENSORS)
        return version, tensors, self.count("a key count", limits.KEYS)

    def header(self) -> Header:
        version, tensors, keys = self.counts()
        metadata = self.metadata(keys)
        tensor_infos = tuple(self.tensor_info() for _ in range(tensors))
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or not 0 < alignment <= limits.ALIGNMENT or alignment & (alignment - 1):
            raise self.damaged(f"its alignment is not a power of two up to {limits.ALIGNMENT:,}")
        return Header(metadata, tensor_infos, self.at, alignment, version, self.order == ">", self.inner_arrays > 0)

    def version(self) -> int:
        (version,) = self.unpack("I")
        if version and not version & 0xFFFF:  # how gguf.cpp tells the byte order
            self.order = ">"
            (version,) = struct.unpack_from(">I", self.data, len(MAGIC))
        if version == 1:
            raise InputError(f"{self.name} is GGUF version 1, which llama.cpp no longer loads. Download a newer quant.")
        if version not in (2, 3):
            raise InputError(
                f"{self.name} says it is GGUF version {version}, and rigfit reads 2 and 3. "
                "Upgrade rigfit, or download the file again if it is damaged."
            )
        return version

    def metadata(self, keys: int, stop_at: str | None = None) -> Metadata:
        metadata = Metadata()
        for _ in range(keys):
            key = self.text(self.count("a key length", limits.KEY_BYTES))
            if not key or key in metadata or key in metadata.lengths:
                raise self.damaged(f"the key {key[:100]!r} is there twice" if key else "a key is empty")
            if key == stop_at:
                break
            start = self.at
            of_tokenizer = key.startswith("tokenizer.")
            value = self.value(self.unpack("I")[0], depth=0, keep_arrays=not of_tokenizer)
            if isinstance(value, _Skipped):
                metadata.lengths[key] = value.length
            else:
                metadata[key] = value
            if self.order == "<" and not of_tokenizer:
                metadata.encoded[key] = bytes(self.data[start : self.at])
        return metadata

    def value(self, value_type: int, depth: int, keep_arrays: bool) -> object:
        if value_type == ARRAY:
            return self.array(depth + 1, keep_arrays)
        if value_type != STRING:
            return self.unpack(self.scalar_code(value_type))[0]
        length = self.count("a string length", limits.STRING_BYTES)
        if length <= _KEPT_STRING_BYTES or depth:
            return self.text(length)
        self.advance(length)
        return _Skipped(length)

    def array(self, depth: int, keep: bool) -> object:
        (value_type,) = self.unpack("I")
        items = self.count("an array length", limits.ARRAY_ITEMS)
        keep = keep and items <= min(_KEPT_ITEMS, _KEPT_ITEMS_IN_ALL - self.kept_items)
        if keep:
            self.kept_items += items
        if value_type == ARRAY:
            self.inner_arrays += items
            self.within("an array nesting depth", depth + 1, limits.NESTING)
            self.within("a count of nested arrays", self.inner_arrays, limits.KEYS)
            inner = tuple(self.array(depth + 1, keep) for _ in range(items))
            return inner if keep and not any(isinstance(item, _Skipped) for item in inner) else _Skipped(items)
        if value_type == STRING:
            if keep:
                return tuple(self.value(STRING, depth, keep) for _ in range(items))
            self.skip_strings(items)
        elif keep:
            return self.unpack(f"{items}{self.scalar_code(value_type)}")
        else:
            self.advance(items * struct.calcsize(self.scalar_code(value_type)))
        return _Skipped(items)

    def skip_strings(self, left: int) -> None:
        """Nearly all the time goes here, so the loop checks nothing until it runs off the buffer."""
        length_at, data = struct.Struct(self.order + "Q").unpack_from, self.data
        while left:
            self.advance(8)
            at, done = self.at - 8, 0
            try:
                for done in range(left):  # noqa: B007
                    at += length_at(data, at)[0] + 8
                done = left
            except (struct.error, OverflowError, IndexError):
                pass
            left -= done
            self.within("a string length", at - len(data), limits.STRING_BYTES)
            self.advance(at - self.at)

    def tensor_info(self) -> TensorInfo:
        name = self.text(self.count("a tensor name length", limits.NAME_BYTES))
        dimensions = self.within("a tensor dimension count", self.unpack("I")[0], limits.DIMENSIONS)
        *shape, type_id, offset = self.unpack(f"{dimensions}QIQ")
        self.within("a tensor size", math.prod(filter(None, shape)), limits.TENSOR_ELEMENTS)
        return TensorInfo(name, tuple(shape) or (1,), type_id, offset)

    def scalar_code(self, value_type: int) -> str:
        if value_type not in SCALARS:
            raise self.damaged(f"a value has the unknown type {value_type}")
        return SCALARS[value_type]

    def count(self, what: str, limit: int) -> int:
        return self.within(what, self.unpack("Q")[0], limit)

    def within(self, what: str, value: int, limit: int) -> int:
        if value > limit:
            raise limits.past_limit(self.name, what, value, limit)
        return value

    def text(self, length: int) -> str:
        return self.data[self.advance(length) : self.at].decode("utf-8", "replace")

    def unpack(self, codes: str) -> tuple[int, ...]:
        layout = self.order + codes
        return struct.unpack_from(layout, self.data, self.advance(struct.calcsize(layout)))

    def advance(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start = self.at
        self.at += size
        if self.at > len(self.data) and not self.fill(self.within("a header size", self.at, limits.HEADER_BYTES)):
            raise InputError(
                f"{self.name} is cut off inside its header, after {len(self.data):,} bytes. "
                "The download is incomplete: let it finish, or resume it."
            )
        return start

    def fill(self, end: int) -> bool:
        while len(self.data) < end:
            more = self.read(min(max(_FIRST_READ, 3 * len(self.data)), _LARGEST_READ))
            if not more:
                return False
            self.data += more
        return True

    def damaged(self, why: str) -> InputError:
        return damaged(self.name, why)


def damaged(name: str, why: str) -> InputError:
    return InputError(f"{name} is damaged: {why}. Download it again.")

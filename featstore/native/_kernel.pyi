"""The interface of the C++ kernel, whose sources are in this folder. Long calls release the GIL."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from featstore.format.layout import Array
from featstore.format.record import Payload

# The shape, the dtype's code, the time axis, the frames per chunk, the codec's number, tick_power,
# the arithmetic and the bits of the relative error.
_Layout = tuple[Sequence[int], int, int, int, int, int, int, int]
_Integers = Sequence[int] | Array
# The distinct archives, each item's index among them, keys, fingerprints, and for packed rows their
# table and the numbers of their codings.
_Entries = tuple[list[int], list[int], list[str], bytes | None, tuple[Array, list[int]] | None]
_Inflate = Callable[[list[Any], int], Sequence[Any]]

def instruction_set() -> str: ...
def instruction_sets() -> list[str]:
    """Returns the instruction sets that this processor has, the preferred one first."""

def use_instruction_set(name: str, /) -> bool: ...
def cache_key(id: bytes, /) -> bytes: ...
def find_in_cache_table(fd: int, key: bytes, depth: int, /) -> tuple[int, bytes, int, int] | None:
    """The depth and body of the key's leaf, and where its entry starts and ends. None for damage.

    The search starts at `depth`. For a key that is absent, both ends are the body's.
    """

def crc32c(data: bytes, start: int, /) -> int: ...
def fill_random(words: object, key: bytes, /) -> None:
    """Fills an array, 8 bytes at a time, with bits that follow from a key of 16 bytes."""

def pack_label(
    offset: int, kind: bytes, id: bytes, tagged: list[tuple[int, bytes]], rest: int, body: int, /
) -> bytes: ...
def pack_record(
    offset: int, id: bytes, attrs: bytes, payload: Payload, /
) -> tuple[bytes, int, str, int]:
    """Returns a record's descriptor, its size, its key and its checksum."""

def pack_sample(
    offset: int, id: bytes, attrs: bytes, fields: bytes, slots: list[bytes | Payload], /
) -> tuple[list[Iterable[bytes]], int, str, int, int, list[str], int]:
    """Returns a sample's pieces, size, key and seal, the size of its descriptor, each slot's key,
    and the check of those keys. A slot that is given as bytes becomes a cell."""

def encode(values: Array, tick_power: int, /) -> bytes | None:
    """Returns a lilcom chunk of C-contiguous float32 values, or None if one does not fit."""

def header(chunk: bytes, /) -> tuple[tuple[int, ...], int, tuple[int, ...]] | None:
    """Returns a lilcom chunk's shape, tick_power and coefficients, or None if it is invalid."""

def decode(tasks: Sequence[tuple[bytes, int, int, bool, Array]], /) -> list[int]:
    """Runs (chunk, first frame, last frame, fused, out) tasks, and returns their outcomes."""

def can_cast(dtype: int, to: int, /) -> bool: ...
def add_moments(frames: Array, dtype: int, count: int, mean: Array, squares: Array, /) -> int:
    """Adds the finite frames to the float64 moments of `count` others. Returns the new count."""

# See rice/encode.h. These take the bytes of C-contiguous, aligned values.
def encode_grid(values: Array, shape: Sequence[int], tick_power: int, /) -> bytes | None: ...
def encode_relative(
    values: Array, shape: Sequence[int], dtype: int, error: float, has_vectors: bool, /
) -> bytes | None: ...
def encode_exact(
    values: Array, shape: Sequence[int], size: int, is_signed: bool, fraction_bits: int, /
) -> bytes: ...
def estimate_zstd(values: Array, shape: Sequence[int], size: int, /) -> int:
    """Returns a size that zstd on byte planes is unlikely to get under, or else 0."""

def widen(values: Array, dtype: int, out: Array, /) -> None:
    """Casts float16 or bfloat16 to float32."""

# See python/slots.h. Offsets, sizes and the like are contiguous int64 arrays.
def put_frames(buffer: Array, slots: Array, frames: Array, /) -> None: ...
def take_frames(buffer: Array, slots: Array, out: Array, /) -> None: ...
def join_slots(contents: list[Array], sizes: list[Array], offset: int, seal: int, /) -> bytes: ...
def damaged_slots(
    buffer: Array, starts: Array, sizes: Array, offsets: Array, seals: Array, /
) -> list[int]: ...

class Survey:
    """Tests whether a step is safe for an array (precision/survey.h). It is not thread-safe."""

    def __init__(
        self,
        width: int,
        frame: float,
        value: float,
        change: float,
        noise: float,
        floor: float,
        negligible: float,
        span: int,
        /,
    ) -> None: ...
    def add(self, frames: Array, dtype: int, /) -> None: ...
    def result(
        self, share: float, least: int, /
    ) -> tuple[float, int | None, int | None, int | None]:
        """Returns the largest magnitude, and the first small frame, small column and slow column.

        A column fails if at least `least` of its numbers count, and `share` of those are small.
        """

class RowEncoder:
    """Encodes the rows of one column of a pack (rows/encode.h). It is not thread-safe."""

    def __init__(
        self, dtype: int, values: int, frames: int, tick_power: int | None, error: float, /
    ) -> None: ...
    @staticmethod
    def keeping_steps(values: int, frames: int, /) -> RowEncoder:
        """Returns an exact encoder for float32 rows that were rounded by a relative error."""

    def encode(self, rows: Array, dtype: int, out: Array, sizes: Array, /) -> tuple[bytes, int]:
        """Returns the codec's parameters, and the first row that the grid cannot hold or -1."""

class RowDecoder:
    """Decodes the rows of one column of a pack (rows/decode.h). Threads may share one."""

    nbytes: int
    def __init__(
        self, dtype: int, values: int, frames: int, tick_power: int, parameters: bytes, /
    ) -> None: ...

def decode_rows(
    decoders: Sequence[RowDecoder],
    decoder_of: Array,
    buffer: Array,
    starts: Array,
    sizes: Array,
    out: Array,
    places: Array,
    dtype: int,
    /,
) -> list[int]: ...

class Buffer:
    """Uninitialised memory that returns to a small pool when its last reference is dropped."""

    def __init__(self, size: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class FileWatch:
    """Tells whether a path still leads to an open file, and whether that is unchanged."""

    def __init__(self, fd: int, path: bytes, /) -> None: ...
    def is_current(self) -> bool: ...

class RowCoding:
    """A column of a pack. Text and bytes have no decoder, and `unpack` if they are compressed."""

    def __init__(
        self,
        layout: _Layout,
        decoder: RowDecoder | None,
        unpack: Callable[[bytes], bytes | None] | None,
        /,
    ) -> None: ...

class Fetch:
    """Plans, checks and decodes one read (python/fetch.h). It is not thread-safe.

    Fields, files and items are known by their numbers. reading/pipeline.py wraps it.
    """

    def __init__(
        self,
        file_of: _Integers,
        keys: list[str],
        fingerprints: bytes | None,
        rows: Sequence[Any] | None,  # a `Rows` of reading/requests.py
        fields: Sequence[Sequence[Any]],  # Each begins with a `Field`, its starts and its stops.
        threads: int,
        /,
    ) -> None: ...
    def begin(self, file: int, size: int, is_bare: bool, /) -> None: ...
    def read(self, file: int, fd: int, must_wait: bool, size: int | None, is_bare: bool, /) -> bool:
        """With a size, it begins the file first."""

    def wanted(self, file: int, /) -> list[tuple[int, int]]: ...
    def feed(self, file: int, answers: Sequence[bytes], /) -> None: ...
    def adopt(
        self, field: int, item: int, layout: _Layout, start: int, stop: int, chunks: Any, /
    ) -> None: ...
    def hold(
        self, field: int, item: int, layout: _Layout, frames: int, values: Array, /
    ) -> None: ...
    def unstable_chunks(self, file: int, /) -> list[bytes]: ...
    def set_arithmetic(self, file: int, arithmetic: int, /) -> None: ...
    def check(self, field: int, /) -> None: ...
    def take_failures(self) -> list[tuple[int, int, int, str | list[tuple[int, bytes]]]]:
        """Returns each new failure's field, item, errno or 0, and evidence.

        That is a word for a row, and for a record the offsets and bytes that were read.
        """

    def measure(
        self, field: int, /
    ) -> tuple[Array, list[tuple[int, tuple[int, ...], int, bool, bool]], Array]: ...
    def layout_of(self, field: int, item: int, /) -> _Layout | None: ...
    def slice_of(self, field: int, item: int, /) -> tuple[_Layout, int, int, list[bytes]]: ...
    def stored_rows(self, field: int, /) -> bytes: ...
    def values(
        self,
        field: int,
        items: _Integers | None,
        cast_to: int,
        as_bytes: bool,
        is_pooled: bool,
        dtype_of: Callable[[int], Any],
        inflate: _Inflate,
        /,
    ) -> list[Any] | None:
        """Returns None if an item fails."""

    def decode_joined(
        self, field: int, joined: Array, items: _Integers | None, dtype: int, inflate: _Inflate, /
    ) -> None: ...
    def decode_padded(
        self,
        field: int,
        batch: Array,
        rows: _Integers,
        pad_value: bytes,
        pads_left: bool,
        dtype: int,
        inflate: _Inflate,
        /,
    ) -> None: ...

class IndexTables:
    """Looks up ids and positions in a store's index (python/index_tables.h).

    Threads may share one. Every method raises `StaleIndexError` if it meets damage.
    """

    def __init__(
        self,
        fd: int,
        arrays: int,
        bucket_bits: int,
        block_bits: int,
        rows_order_buckets_table: Sequence[int],
        block_table: bytes,
        /,
    ) -> None: ...
    def add_packs(self, shape: Sequence[int], runs: bytes, codings: bytes, room: Array, /) -> None:
        """See `PackIndex` in pack_index.h."""

    def find(self, ids: Iterable[object], /) -> list[int]: ...
    def find_rows(self, ids: Iterable[object], with_named: bool, /) -> list[int]: ...
    def ids(self, positions: _Integers, /) -> list[str]: ...
    def joined_ids(self, positions: _Integers, sizes: Array, /) -> bytes: ...
    def test(self, offset: int, size: int, /) -> None: ...
    def read(self, offset: int, size: int, /) -> bytes: ...
    def stored_sizes(self, positions: _Integers, slots: Sequence[int], /) -> Array: ...
    def have_equal_frames(self, slots: Sequence[int], count: int, /) -> bool: ...
    def frames_in_slot(self, slot: int, frames: Array, /) -> None: ...
    def entries_at(self, positions: _Integers, archive_count: int, /) -> _Entries: ...
    def entries_of(
        self, ids: Iterable[object], archive_count: int, /
    ) -> tuple[list[int], _Entries | None]:
        """Returns each id's position or -1, and the entries if all were found."""

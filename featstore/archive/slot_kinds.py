"""Which kinds of field the bytes of a slot could be."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from featstore.archive.fetch import fetch_record
from featstore.codecs.blocks import STRING_CHUNK_BYTES
from featstore.codecs.decoding import try_decoding
from featstore.errors import CorruptError
from featstore.format.fields import FieldKind, Fields, make_fields
from featstore.format.layout import Layout
from featstore.format.sample import Slot, parse_cell
from featstore.storage.source import run_plan

Read = Callable[[int, int], bytes]
Kinds = set[FieldKind]


def kinds_of_cell(read: Read, slot: Slot, seal: int) -> Kinds:
    value = parse_cell(slot.offset, read(slot.offset, slot.end - slot.offset), seal)
    return _kinds_of_string([value.tobytes()]) if value.ndim else {FieldKind.NUMBER}


def kinds_of_record(read: Read, slot: Slot, layout: Layout, named: FieldKind | None) -> Kinds:
    """Only what may be text is decoded. Without a `named` kind, its chunks' size tells."""
    kinds = {FieldKind.ARRAY} if layout.shape else set()
    if len(layout.shape) != 1 or layout.dtype != np.uint8:
        return kinds
    if named is FieldKind.TEXT or (named is None and layout.chunk_frames == STRING_CHUNK_BYTES):
        return kinds | _kinds_of_string(_decoded(read, slot, layout))
    return kinds | {FieldKind.BYTES} if named else kinds


def made_up_fields(possible: Sequence[Kinds]) -> Fields:
    """Names in the order of the slots, for kinds that fit them. None at all if there are none."""
    kinds, is_array = {}, False
    for slot, options in enumerate(possible):
        is_array = is_array or options == {FieldKind.ARRAY}  # Arrays come after all the rest.
        order = [FieldKind.NUMBER, FieldKind.TEXT, FieldKind.BYTES]
        fitting = [kind for kind in ([FieldKind.ARRAY] if is_array else order) if kind in options]
        if not fitting:
            return ()
        kinds[f"field_{slot:0{len(str(len(possible) - 1))}}"] = fitting[0]
    return make_fields(kinds) if kinds else ()


def _kinds_of_string(pieces: Iterable[bytes]) -> Kinds:
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return {FieldKind.BYTES}
    return {FieldKind.BYTES, FieldKind.TEXT}


def _decoded(read: Read, slot: Slot, layout: Layout) -> Iterator[bytes]:
    step = layout.chunk_frames * -(-STRING_CHUNK_BYTES // layout.chunk_frames)
    for start in range(0, layout.frames, step):
        try:
            plan = fetch_record("", slot.end, slot.bounds, start, start + step, None)
            values = try_decoding(run_plan(plan, read))
        except CorruptError:
            values = None
        if values is None:
            raise CorruptError(f"its value at byte {slot.offset:,} does not decode.")
        yield values.tobytes()

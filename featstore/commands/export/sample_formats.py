"""Writes samples: as HDF5 groups, as folders of `.npy` files, or one field as a Kaldi ark."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

import h5py
import numpy as np

from featstore.commands.export import formats, names
from featstore.commands.export.formats import ID_ATTR, Pieces
from featstore.commands.pieces import read_in_pieces
from featstore.commands.stored_samples import StoredField, StoredSample
from featstore.errors import CorruptError, UnsupportedError, UsageError, placed, quoted
from featstore.format.fields import FieldKind, Fields, listed
from featstore.format.layout import Array
from featstore.store.info import ArrayInfo

MAX_STRING_BYTES = 2**23


class SampleTarget(formats.Target, Protocol):
    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        """As `add`. A failure leaves none of its fields."""


class Hdf5Samples(formats.Hdf5Target):
    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        name = names.hdf5_name(sample.id, self._store)
        attrs, altered = formats.with_ours(sample.attrs, {ID_ATTR: name != sample.id and sample.id})
        with self._new_group(name, attrs):
            for stored in sample.fields:
                field, part = stored.field, names.field_name(stored.field.name)
                info, pieces, retyped = field_with_text(sample, stored, h5py.string_dtype())
                ours = {
                    "featstore_field": part != field.name and field.name,
                    "featstore_kind": field.is_string and field.kind.value,
                }
                altered |= retyped | formats.write_dataset(
                    self._file, f"{name}/{part}", info, pieces, ours
                )
        return name, altered


class NpySamples(formats.NpyTarget):
    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        parts = [names.field_name(stored.field.name) for stored in sample.fields]
        name = names.file_name(sample.id, is_folder=True)
        # The file system may ignore case or accents.
        if os.path.lexists(self._path(f"{name}/{parts[0]}".encode())):
            name = names.hashed(sample.id)
        altered, written = formats.dropped(sample.attrs), []
        try:
            for stored, part in zip(sample.fields, parts, strict=True):
                info, pieces, retyped = field_with_text(sample, stored, np.dtype(str))
                self._write(f"{name}/{part}", info, pieces)
                written.append(f"{name}/{part}")
                altered |= retyped | formats.dropped({}, info.time_axis)
        except Exception:
            for path in written:
                self._remove(path.encode())
            raise
        return name, altered


class ArkSamples(formats.ArkTarget):
    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        (stored,) = sample.fields
        info, pieces, retyped = field_with_text(sample, stored, np.dtype(str))
        if not info.shape:  # Kaldi keeps a label as a vector of one.
            info = replace(info, shape=(1,))
            pieces = ((place, values.reshape(1)) for place, values in pieces)
        try:
            name, altered = self.add(replace(info, attrs=sample.attrs), pieces)
        except UnsupportedError as error:
            raise placed(error, f"field {quoted(stored.field.name)}") from None
        return name, altered | retyped


def check_fits_ark(chosen: Fields, fields: Fields) -> None:
    choices = [field.name for field in fields if not field.is_string]
    advice = f"Choose one of {listed(choices)} with --field, or export" if choices else "Export"
    if len(chosen) > 1:
        several = listed([field.name for field in chosen])
        cause = f"an ark holds one array for each id, not the fields {several}"
    elif (one := chosen[0]).is_string:
        cause = f"an ark holds numbers, and the field {quoted(one.name)} is {one.kind.phrase}"
    else:
        return
    raise UsageError(f"{cause}. {advice} to hdf5 or npy.")


def renamed_fields(fields: Collection[str]) -> dict[str, str]:
    return {field: name for field in fields if (name := names.field_name(field)) != field}


def field_array(sample: StoredSample, stored: StoredField) -> tuple[ArrayInfo, Pieces]:
    """Text and bytes are uint8. The attributes are the sample's, so it has none."""
    layout = stored.layout
    info = ArrayInfo(
        sample.id,
        layout.shape,
        layout.dtype,
        layout.codec.name,
        sample.path,
        stored.key or "",
        {},
        layout.time_axis,
        None,
        layout.chunk_frames,
    )
    return info, read_in_pieces(info, stored.read)


def field_with_text(
    sample: StoredSample, stored: StoredField, text_dtype: np.dtype[np.generic]
) -> tuple[ArrayInfo, Pieces, set[str]]:
    """As HDF5 and NumPy hold a field, with the ways in which that alters it."""
    info, pieces = field_array(sample, stored)
    if stored.field.kind is not FieldKind.TEXT:
        return formats.widened(info, pieces)
    # A string is one value, so it is whole in memory. Neither format keeps every NUL in one.
    if stored.layout.nbytes > MAX_STRING_BYTES or not (data := stored.read()).all():
        return info, pieces, {"text_as_bytes"}
    text = np.array(field_text(data, stored), text_dtype)
    return replace(info, shape=(), dtype=text.dtype), [(slice(None), text)], set()


def field_text(data: Array, stored: StoredField) -> str:
    try:
        return data.tobytes().decode()
    except UnicodeDecodeError:
        raise CorruptError(f"field {quoted(stored.field.name)}: its text is not UTF-8.") from None

"""Exports a Lhotse cut manifest that points into the store. No array is copied or read."""

import gzip
import json
import math
from contextlib import nullcontext
from numbers import Real
from typing import Any

from featstore.commands.contents import FieldValue
from featstore.commands.export.targets import Export, Item
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.fields import FieldKind
from featstore.sources.lhotse.manifests import ManifestEntry, storage_of

# Lhotse's names for the features of `featstore extract`. The name decides how Lhotse mixes them.
_FEATURE_TYPES = {"fbank": "kaldi-fbank", "mfcc": "kaldi-mfcc", "whisper": "whisper-fbank"}
_SUPERVISED = ("text", "speaker")
_USUAL_RATE = 16_000


def write_cuts(
    export: Export, frame_shift: float | None = None, sample_rate: int | None = None
) -> None:
    """Writes a cut for each item.

    The array `features`, or else the first array, gives the cut's features and duration. `text` and
    `speaker` make a supervision, and the other fields become the cut's custom fields.
    """
    dest, attrs = export.dest, export.store.attrs
    if not dest.name.endswith((".jsonl", ".jsonl.gz")):
        raise UsageError(f"{dest}: Lhotse needs a name that ends with .jsonl or .jsonl.gz.")
    if not any(field.is_array for field in export.fields):
        raise UsageError("a cut needs an array for its features, and none of these fields is one.")
    for field in export.fields:
        if field.kind is FieldKind.BYTES:
            raise UsageError(
                f"a cut has no place for the bytes of the field {quoted(field.name)}. Choose the "
                "other fields."
            )
    kind = _FEATURE_TYPES.get(str(attrs.get("features")), "featstore")
    timing = _timing(
        frame_shift or attrs.get("frame_shift"), sample_rate or attrs.get("sample_rate")
    )
    file = export.open(dest)

    def add(item: Item) -> str:
        lines.write(json.dumps(_cut(item, kind, *timing)).encode() + b"\n")
        return item.id

    is_gzip = dest.name.endswith(".gz")
    with gzip.GzipFile("", "wb", 6, file, 0) if is_gzip else nullcontext(file) as lines:
        export.write_all(add)


def _cut(item: Item, kind: str, shift: float, rate: int) -> ManifestEntry:
    arrays = [value for value in item.values if value.field.is_array]
    main = next((value for value in arrays if value.field.name == "features"), arrays[0])
    if len(main.shape) != 2 or main.time_axis or not main.shape[0]:
        raise UnsupportedError(
            "a cut's features are one or more frames by bins, and this array has the shape "
            f"{main.shape} with time on axis {main.time_axis}."
        )
    # Lhotse counts frames from the duration, with a hop of a whole number of samples.
    times = {"start": 0.0, "duration": main.shape[0] * round(shift * rate) / rate}
    features = {
        "type": kind,
        "num_frames": main.shape[0],
        "num_features": main.shape[1],
        "frame_shift": shift,
        "sampling_rate": rate,
        **times,
        **_storage(item, main),
        "recording_id": item.id,
        "channels": 0,
    }
    custom = {value.field.name: _custom(item, value) for value in item.values if value is not main}
    labels = {
        name: str(custom.pop(name))
        for name in _SUPERVISED
        if isinstance(custom.get(name), str | int)
    }
    supervision = {"id": item.id, "recording_id": item.id, **times, "channel": 0, **labels}
    cut = {"id": item.id, **times, "channel": 0, "supervisions": [supervision] if labels else []}
    return cut | {"features": features, **({"custom": custom} if custom else {}), "type": "MonoCut"}


def _timing(shift: Any, rate: Any) -> tuple[float, int]:
    """Checks the frame shift and the sample rate, and returns them."""
    if not isinstance(shift, int | float) or not 0 < shift < math.inf:
        raise UsageError(
            "a cut has a duration, and the store does not record the seconds between its frames. "
            "Give them with --frame-shift (frame_shift= in Python), such as 0.01 for Kaldi."
        )
    if rate is None:
        rate = _USUAL_RATE
        if not math.isclose(shift * rate, round(shift * rate)):
            raise UsageError(f"a shift of {shift} s needs --sample-rate (sample_rate= in Python).")
    elif not isinstance(rate, Real) or not float(rate).is_integer():
        raise UsageError(f"the sample rate is {quoted(rate)}, not a whole number.")
    if round(shift * rate) < 1:
        raise UsageError(f"a frame shift of {shift} s is less than one sample at {rate} Hz.")
    return shift, int(rate)


def _custom(item: Item, value: FieldValue) -> Any:
    if value.field.is_array:
        return {**_storage(item, value), "shape": value.shape}
    if value.field.kind is FieldKind.TEXT:
        return value.text()
    if isinstance(number := value.whole().item(), complex):
        raise UnsupportedError(f"field {quoted(value.field.name)}: JSON has no complex numbers.")
    return number


def _storage(item: Item, value: FieldValue) -> ManifestEntry:
    column, at = value.column, value.item
    file, key, layout = column.file(at), column.key(at), column.layout(at)
    assert file and key and layout
    kind, path, key = storage_of(file, key, layout)
    if kind == "featstore":
        item.altered.add("need_featstore")
    return {"storage_type": kind, "storage_path": path, "storage_key": key}

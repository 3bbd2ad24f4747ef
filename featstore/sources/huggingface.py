"""The manifests of the folders that Hugging Face's `save_to_disk` writes."""

import json
from typing import Any

from featstore.errors import CorruptError, MissingFileError
from featstore.sources.files import open_text
from featstore.storage.access import exists
from featstore.storage.location import Location


def dataset_files(state: Location) -> list[str] | None:
    """Returns the files that a `state.json` lists, or None if it is another program's."""
    if not exists(state.parent.join("dataset_info.json")):
        return None
    return _data_files(state)


def dataset_dict_files(manifest: Location) -> list[str]:
    """Returns the files of the splits that a `dataset_dict.json` lists."""
    return [
        f"{split}/{name}"
        for split in _names(manifest, _read(manifest).get("splits"))
        for name in _data_files(manifest.parent.join(f"{split}/state.json"))
    ]


def _data_files(state: Location) -> list[str]:
    content = _read(state)
    if content.get("_indices_data_files"):
        raise CorruptError(
            f"{state}: the dataset is a selection from its files. Call flatten_indices() on it, "
            "and save it again."
        )
    files = content.get("_data_files")
    if isinstance(files, list):
        files = [file.get("filename") if isinstance(file, dict) else None for file in files]
    names = _names(state, files)
    if missing := [name for name in names if not exists(state.parent.join(name))]:
        raise MissingFileError(
            f"{state}: it lists {missing[0]!r}, which is missing. Check that the copy finished."
        )
    return names


def _read(manifest: Location) -> dict[str, Any]:
    with open_text(manifest) as text:
        try:
            content = json.load(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise CorruptError(f"{manifest}: it is not valid JSON: {error}.") from None
    return content if isinstance(content, dict) else {}


def _names(manifest: Location, names: object) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CorruptError(f"{manifest}: it does not list names, as save_to_disk writes them.")
    for name in names:
        if name in ("", ".", "..") or set(name) & set("/\\\0"):
            raise CorruptError(f"{manifest}: it lists {name!r}, which is no name in its folder.")
    return names

"""Kaldi's data folders, whose files give each utterance its features, text and speaker."""

import json
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from featstore.errors import CorruptError, FeatstoreError, StorageError, quoted
from featstore.format.fields import PLAIN
from featstore.groups import LeftOut
from featstore.sources.context import PART, Context, SourceFile
from featstore.sources.kaldi_scp import ScpLine, read_scp, scan_scp
from featstore.sources.values import FieldValue, FileScan, Item, sample_item
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, SETTINGS_NAME

FEATS = "feats.scp"
_LABEL_FIELDS = {"text": "text", "utt2spk": "speaker"}  # by the name of the file
_MAX_REPORTED = 100  # the most unused lines of one file that are reported one by one
_LENGTHS = re.compile(r"(utt|reco)2(num_frames|num_samples|dur)(\.\d+)?")
_OTHER_TABLES = re.compile(r"(utt|spk|reco)2\w+|segments|text|cmvn.*")


def folder_files(scp: Location) -> list[str] | None:
    """Returns the names of the files that are converted in the folder of a `feats.scp`.

    Returns None if the folder is a store, whose archives are what it holds.
    """
    if beside(scp, INDEX_NAME) or beside(scp, SETTINGS_NAME):
        return None
    return [file.basename for file in (scp, *label_files(scp))]


def is_bookkeeping(file: Location) -> bool:
    """Returns whether a file that reads as an ark is one of Kaldi's tables about utterances."""
    if _OTHER_TABLES.fullmatch(file.basename) and beside(file, "wav.scp"):
        return True
    return bool(_LENGTHS.fullmatch(file.basename))


def scan_list(file: SourceFile, context: Context) -> FileScan:
    """Scans an scp file. If it came with its folder's labels, each array becomes a sample."""
    parts = context.shared(_parts) if file.location.basename == FEATS else set()
    files = [at for at in map(file.location.parent.join, _LABEL_FIELDS) if at.key in parts]
    if not files:
        yield from context.explain_if_empty(scan_scp(file, context), file)
        return
    context.choices.allow_only("a Kaldi data folder", "time_axis", "transpose")
    labels = Labels(files)

    def as_sample(line: ScpLine, item: Item) -> Item:
        values: dict[str, FieldValue] = {"features": item.values[PLAIN.name], **labels.of(line)}
        sample = sample_item(item.id, item.origin, values, item.attrs)
        return sample._replace(versions=item.versions)

    yield from context.explain_if_empty(scan_scp(file, context, as_sample), file)
    for origin, reason in labels.unused(line.id for line in read_scp(file.location)):
        yield LeftOut(origin, reason)


def _parts(context: Context) -> set[object]:
    return {file.location.key for file in context.files if file.kind == PART}


def label_files(scp: Location) -> list[Location]:
    return [file for name in _LABEL_FIELDS if (file := beside(scp, name))]


def beside(scp: Location, name: str) -> Location | None:
    """Returns the file with this name in the folder of an scp file, if there is one."""
    with suppress(FeatstoreError):  # A server need not say what else it has.
        if exists(file := scp.parent.join(name)):
            return file
    return None


class Labels:
    """The text and the speaker of each utterance, from the files `text` and `utt2spk`."""

    def __init__(self, files: Iterable[Location]) -> None:
        self._tables = {_LABEL_FIELDS[file.basename]: Table(file) for file in files}
        self.fields = tuple(self._tables)

    def of(self, utterance: ScpLine) -> dict[str, str]:
        """Returns an utterance's labels by field. Raises an error if it lacks one."""
        labels = {}
        for field, table in self._tables.items():
            origin, id, labels[field] = table.one(utterance.id, utterance.origin)
            if field == "speaker" and not labels[field]:
                raise CorruptError(f"{origin}: there is no speaker after the id {quoted(id)}.")
        return labels

    def unused(self, ids: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yields the origin of each line that belongs to none of these utterances, and why."""
        if self._tables:
            used = Grouped((id, 0) for id in ids)
            for table in self._tables.values():
                yield from table.unused(used.__getitem__, "there is no utterance")


class Table:
    """A file of an id and a value on each line, as it was at one moment."""

    def __init__(
        self, location: Location, key: Callable[[ScpLine], str] = lambda line: line.id
    ) -> None:
        self.location = location
        version = FileVersion.now(location)
        with blaming_changes([version]):
            self._lines = Grouped((key(line), line) for line in read_scp(location))
        version.check()

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def all(self, key: str) -> list[ScpLine]:
        return [ScpLine(*line) for line in self._lines[key]]

    def one(self, id: str, needed_at: str) -> ScpLine:
        """Returns the one line with this id. `needed_at` is the line that needs it."""
        lines = self.all(id)
        if not lines:
            raise CorruptError(f"{needed_at}: {quoted(id)} has no line in {self.location}.")
        if other := next((line for line in lines if line.text != lines[0].text), None):
            raise CorruptError(
                f"{other.origin}: {quoted(id)} has another value at {lines[0].origin}. Keep one."
            )
        return lines[0]

    def unused(self, users: Callable[[str], object], cause: str) -> Iterator[tuple[str, str]]:
        """Yields the origin of each line whose key has no `users`, and the reason."""
        unused = (id for id in self if not users(id))
        for id in islice(unused, _MAX_REPORTED):
            yield self.all(id)[0].origin, f"{cause} {quoted(id)}."
        if more := sum(1 for _ in unused):
            yield str(self.location), f"{cause} {more:,} more of its ids."


class Grouped:
    """JSON values grouped by key, on disk, because a corpus's lists may not fit in memory.

    Keys and values keep the order in which they first came.
    """

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        weakref.finalize(self, self._database.close)
        rows = ((json.dumps(key), json.dumps(value)) for key, value in pairs)
        with _temporary_space(), self._database:
            self._database.execute("CREATE TABLE lines (key TEXT, value TEXT)")
            self._database.executemany("INSERT INTO lines VALUES (?, ?)", rows)
            self._database.execute("CREATE INDEX by_key ON lines (key)")

    def __getitem__(self, key: str) -> list[Any]:
        """Returns the values that have this key, which may be none."""
        query = "SELECT value FROM lines WHERE key = ? ORDER BY rowid"
        return [json.loads(value) for (value,) in self._database.execute(query, [json.dumps(key)])]

    def __iter__(self) -> Iterator[str]:
        query = "SELECT key FROM lines GROUP BY key ORDER BY min(rowid)"
        with _temporary_space():
            yield from (json.loads(key) for (key,) in self._database.execute(query))


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"the lists could not be sorted in a temporary file: {error}. Set TMPDIR to a folder "
            "with more room."
        ) from None

"""Frees an id that an earlier run wrote, so that a Lhotse writer can give it a new array.

An older manifest may still name the earlier array, so that is kept, as a copy under another id.
"""

import threading
from contextlib import closing, suppress

from featstore.archive.appender import Appender
from featstore.archive.fetch import fetch_descriptor, fetch_record
from featstore.archive.listing import list_archive
from featstore.archive.moves import id_of_copy
from featstore.codecs.blocks import EncodedItem
from featstore.codecs.encoding import Encoded
from featstore.errors import CorruptError
from featstore.format.archive_index import Entry
from featstore.format.pack import is_run_key
from featstore.format.record import parse_key
from featstore.format.text import encode_attrs
from featstore.storage.access import open_source
from featstore.storage.source import run_plan


class EarlierRecords:
    """The records that an archive had when it was opened. Threads may share one."""

    def __init__(self, archive: Appender) -> None:
        self._archive, self._end = archive, archive.size
        self._entries: dict[str, Entry] | None = {} if archive.fields or not len(archive) else None
        self._lock = threading.Lock()

    def set_aside(self, id: str) -> None:
        """Does nothing for an id that is not among them."""
        self._archive.check_writable()
        with self._lock:
            if self._entries is None:
                with closing(open_source(self._archive.location)) as source:
                    entries = list_archive(source, self._end).entries()
                    self._entries = {one.id: one for one in entries if not is_run_key(one.key)}
            if entry := self._entries.get(id):
                if id_of_copy(entry) not in self._archive:  # A killed writer may have made it.
                    with suppress(CorruptError):  # A damaged array has nothing to keep.
                        self._copy(entry)
                self._archive.hide(entry)
                del self._entries[id]

    def _copy(self, entry: Entry) -> None:
        with closing(open_source(self._archive.location)) as source:
            record = str(source.location), source.size, parse_key(entry.key)
            attrs = run_plan(fetch_descriptor(*record, None), source.read).attrs
            whole = run_plan(fetch_record(*record, None, None, None), source.read)
        copy = Encoded(whole.layout, whole.chunks)
        self._archive.append([EncodedItem(id_of_copy(entry), encode_attrs(attrs), [copy])])

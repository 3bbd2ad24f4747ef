"""The record of which shards of a job have started and finished.

Each fact is an empty file, since the shards of a remote store share no lock.
"""

import re
from contextlib import suppress

from featstore.errors import MissingFileError
from featstore.storage.access import remove_folder, walk, whole_file
from featstore.storage.location import Location

SHARDS_FOLDER = ".shards"
_FACT = re.compile(r"(\d+)/(\d+)\.(started|finished)")
_ARCHIVE = re.compile(r"part-(\d+)of(\d+)-")


def note_started(root: Location, number: int, total: int) -> None:
    """A job that is split in another way replaces the record."""
    for other in {fact[0] for fact in _facts(root)} - {total}:
        remove_folder(root.join(f"{SHARDS_FOLDER}/{other}"))
    with whole_file(root.join(f"{SHARDS_FOLDER}/{total}/{number}.started")):
        pass


def note_finished(root: Location, number: int, total: int) -> None:
    with whole_file(root.join(f"{SHARDS_FOLDER}/{total}/{number}.finished")):
        pass


def forget_shards(root: Location) -> None:
    for total in {fact[0] for fact in _facts(root)}:
        remove_folder(root.join(f"{SHARDS_FOLDER}/{total}"))


def unfinished_shards(root: Location, archives: list[str]) -> list[str]:
    """Each as "K/N". A shard that has archives but no record was run by an older release."""
    facts = _facts(root)
    stored = {(int(name[2]), int(name[1])) for name in map(_ARCHIVE.match, archives) if name}
    return [
        f"{number}/{total}"
        for total in sorted({fact[0] for fact in facts})
        for number in range(total)
        if (total, number, "finished") not in facts
        and ((total, number, "started") in facts or (total, number) not in stored)
    ]


def _facts(root: Location) -> set[tuple[int, int, str]]:
    with suppress(MissingFileError):
        names = filter(None, map(_FACT.fullmatch, walk(root.join(SHARDS_FOLDER))))
        return {(int(name[1]), int(name[2]), name[3]) for name in names}
    return set()

"""A file that changes under a job is noticed."""

import pytest

from featstore.storage.changes import ChangedError, FileVersion
from featstore.storage.location import Location


def test_a_changed_or_deleted_file_is_told_from_an_unchanged_one(path):
    path.write_bytes(b"one")
    version = FileVersion.now(Location(path))
    version.check()
    path.write_bytes(b"other")
    with pytest.raises(ChangedError, match="changed while"):
        version.check()
    path.unlink()
    with pytest.raises(ChangedError, match="was deleted"):
        version.check()

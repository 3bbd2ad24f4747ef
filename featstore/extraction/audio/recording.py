"""One item of `featstore extract`."""

from typing import NamedTuple

from featstore.extraction.audio.formats import USUAL
from featstore.storage.location import Location


class Recording(NamedTuple):
    id: str
    origin: str  # where it was named, for messages
    location: Location | None
    channel: int | None  # in the file; None for the mean of all
    refusal: str = ""  # why there is no location
    data: bytes | None = None  # the file, if it was fetched ahead
    rank: int = USUAL  # of its file's name, where that gave the id
    is_optional: bool = False  # It is a video that lay in a folder, so it need hold no audio.

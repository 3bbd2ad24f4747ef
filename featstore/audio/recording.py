"""The items of `featstore extract`, and the audio files that they come from."""

from typing import NamedTuple

from featstore.audio.formats import USUAL
from featstore.storage.location import Location

MAX_OVERSHOOT = 0.5  # Kaldi cuts a segment short that ends up to this many seconds too late.


class Side(int):
    """The channel of one side of a call, unless the file is mono and so holds only that side."""


class Recording(NamedTuple):
    id: str
    origin: str  # where it was named, for messages
    location: Location | None
    channel: int | None  # in the file; None for the mean of all
    refusal: str = ""  # why there is no location
    data: bytes | None = None  # the file, if it was fetched ahead
    rank: int = USUAL  # of its file's name, where that gave the id
    is_optional: bool = False  # It is a video that lay in a folder, so it need hold no audio.
    is_one_channel: bool = False  # Its list's command gives `channel` alone.


class Utterance(NamedTuple):
    """A recording or a segment of one, at one speed."""

    id: str
    origin: str
    recording: Recording
    start: float = 0.0  # in seconds
    duration: float | None = None  # None for all the rest
    speed: float = 1.0
    labels: tuple[tuple[str, str], ...] = ()  # the other fields of its sample
    refusal: str = ""  # why it cannot be stored
    overshoot: float = MAX_OVERSHOOT

    @classmethod
    def whole(cls, recording: Recording) -> "Utterance":
        return cls(recording.id, recording.origin, recording)

    @classmethod
    def refused(cls, id: str, origin: str, refusal: str) -> "Utterance":
        return cls(id, origin, Recording(id, origin, None, 0, refusal), refusal=refusal)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.duration is None and self.speed == 1

    def at_speed(self, speed: float) -> "Utterance":
        """Named as Kaldi's `perturb_data_dir_speed_3way.sh` names it, and its speaker."""
        if speed == 1:
            return self
        prefix = f"sp{speed}-"
        labels = tuple((name, prefix * (name == "speaker") + text) for name, text in self.labels)
        return self._replace(id=prefix + self.id, speed=speed, labels=labels)

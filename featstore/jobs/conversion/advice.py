"""What to tell a user whose sources give an id twice."""

import shlex
from collections.abc import Iterable, Sequence

from featstore.errors import DuplicateIdError
from featstore.jobs.clashes import Named, refuse_clashes
from featstore.sources.choices import Choices
from featstore.sources.context import SourceFile
from featstore.sources.items import Listed, SourceRows


def refuse_repeats(items: Iterable[Listed], files: Sequence[SourceFile], choices: Choices) -> None:
    try:
        refuse_clashes(lambda: map(_named, items), "")
    except DuplicateIdError as error:
        raise DuplicateIdError(f"{error}{_advice_on_repeated_ids(files, choices)}") from None


def _advice_on_repeated_ids(files: Sequence[SourceFile], choices: Choices) -> str:
    """Returns the option that most likely separates the ids, judging by the files alone."""
    instead = f", in place of --id-from {choices.id_from}" if choices.id_from else ""
    hdf5_files = [file.location for file in files if file.kind == "hdf5"]
    if hdf5_files and not choices.samples:
        from featstore.sources.hdf5.suggestions import suggest_samples

        if pattern := suggest_samples(hdf5_files):
            return f"Make a sample of each, with --samples {shlex.quote(pattern)}{instead}."
    if choices.id_from != "source/path" and len({file.source for file in files}) > 1:
        return f"Tell them apart with --id-from source/path{instead}."
    lacks_file_names = len(files) > 1 and choices.id_from in (None, "path")
    if lacks_file_names or choices.id_from in ("stem", "group"):
        return f"Tell them apart with --id-from stem/path{instead}."
    return "Leave such ids out with --exclude PATTERN, or fix the source."


def _named(item: Listed) -> Named:
    return item if isinstance(item, SourceRows) else (item.id, item.origin)

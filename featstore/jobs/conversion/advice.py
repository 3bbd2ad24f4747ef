"""What to tell a user whose sources give an id twice. Each hint is tried before it is given."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from featstore.errors import DuplicateIdError, FeatstoreError
from featstore.jobs.clashes import Named, refuse_clashes
from featstore.jobs.conversion.shared_fields import SharedFields
from featstore.jobs.conversion.source_files import SourceFile
from featstore.sources.choices import Choices
from featstore.sources.items import LeftOut, Listed, SourceRows

Listing = Callable[[Choices], Iterable[Listed | LeftOut]]


def refuse_repeats(
    items: Iterable[Listed], listing: Listing, files: Sequence[SourceFile], choices: Choices
) -> None:
    try:
        refuse_clashes(lambda: map(_named, items), "")
    except DuplicateIdError as error:
        hints = (hint for hint, other in _candidates(files, choices) if _works(listing, other))
        hint = next(hints, "Leave such ids out with --exclude PATTERN, or mend the source.")
        raise DuplicateIdError(f"{error}{hint}") from None


def _candidates(files: Sequence[SourceFile], choices: Choices) -> Iterator[tuple[str, Choices]]:
    instead = f", in place of --id-from {choices.id_from}" * bool(choices.id_from)
    grouped = [file.location for file in files if file.kind == "hdf5"]
    if grouped and not choices.samples:
        from featstore.sources.hdf5.suggestions import suggest_samples

        if pattern := suggest_samples(grouped):
            with suppress(FeatstoreError):
                other = replace(choices, id_from=None, samples=pattern)
                yield (
                    f"Make a sample of each, with --samples {shlex.quote(pattern)}{instead}.",
                    other,
                )
    for rule in ("stem/path", "source/path", "path"):
        if rule != choices.id_from:
            yield f"Tell them apart with --id-from {rule}{instead}.", replace(choices, id_from=rule)


def _works(listing: Listing, choices: Choices) -> bool:
    def named() -> Iterator[Named]:
        items = (item for item in listing(choices) if not isinstance(item, LeftOut))
        return map(_named, SharedFields().watch(items))

    with suppress(FeatstoreError):
        return refuse_clashes(named, "") > 0
    return False


def _named(item: Listed) -> Named:
    return item if isinstance(item, SourceRows) else (item.id, item.origin)

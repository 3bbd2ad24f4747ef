"""The forms that the result of `extract`'s function may take, and how one value is stored."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn

from featstore.codecs.inputs import stacking_advice
from featstore.encoding.settings import Settings
from featstore.encoding.values import group_of_pieces, group_of_value
from featstore.errors import FeatstoreWarning, UsageError, quoted, warn
from featstore.jobs.output import JobWriter


@dataclass(frozen=True, eq=False)
class Output:
    """What `extract`'s function returns or yields to give a source several ids, or attributes.

    `value` is an array, an iterator of an array's pieces, or a dict of fields.
    """

    id: str
    value: Any
    attrs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Several:
    outputs: Iterator[Output]


@dataclass(frozen=True)
class Nothing:
    """No `Output`s. But among plain arrays, it is an empty list of values or of pieces."""

    value: Any


def classify(result: Any) -> Several | Nothing | Any:
    """Any other result is the source's one value. An iterator is started, and so replaced."""
    if _has_outputs(result):
        return Several(_flattened([result]))
    if _is_empty(result):
        return Nothing(result)
    if not isinstance(result, Iterator):
        return result
    empty: list[Any] = []
    for first in result:
        if _has_outputs(first):
            return Several(_flattened(chain([first], result)))
        if isinstance(first, Mapping):
            raise UsageError(
                "fn yielded a dict. Return one dict for a source, or give each an id of its own "
                "with featstore.Output(id, sample)."
            )
        if not _is_empty(first):
            return chain(empty, [first], result)
        empty = [first]
    return Nothing(iter(empty))


def store_value(
    id: str, value: Any, settings: Settings, output: JobWriter, attrs: bytes = b""
) -> None:
    """Stores an array, an iterator of an array's pieces, or a sample. Raises if that fails."""
    make_group = group_of_pieces if isinstance(value, Iterator) else group_of_value
    output.add(make_group(id, value, attrs), settings, on_failure=_raise)
    if advice := stacking_advice(value):
        warn(f"array {quoted(id)}: {advice}", FeatstoreWarning)


def _raise(id: str, error: BaseException) -> NoReturn:
    raise error


def rows_of(batch: Any, count: int) -> list[Any]:
    """A batched function's result for each of its sources."""
    if isinstance(batch, Mapping):
        columns = {name: _column(name, column, count) for name, column in batch.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    rows = [batch] if isinstance(batch, Output) else list(batch)
    if len(rows) == count:
        return rows
    if any(isinstance(row, Output) for row in rows):
        raise UsageError(
            f"fn gave {len(rows)} Outputs for {count} sources. Give one list of Outputs for each "
            "source, so that a rerun can tell which sources are finished."
        )
    raise UsageError(f"fn gave {len(rows)} arrays for {count} sources.")


def _column(name: object, column: Any, count: int) -> list[Any]:
    has_rows = isinstance(column, Sized | Iterator) and getattr(column, "ndim", 1) > 0
    if not has_rows or isinstance(column, str | bytes | bytearray | Mapping | set | frozenset):
        found = f"a single {type(column).__name__}"
    elif len(rows := list(column)) != count:
        found = f"{len(rows)} rows"
    else:
        return rows
    raise UsageError(
        f"fn gave {found} in the field {quoted(name)} for {count} sources. With batch_size, each "
        "field of a dict has one row for each source."
    )


def _has_outputs(value: Any) -> bool:
    """A long list of numbers is told by its ends."""
    if isinstance(value, list | tuple):
        return any(map(_has_outputs, value[:1] + value[-1:]))  # type: ignore[operator]
    return isinstance(value, Output)


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple) and not value


def _flattened(values: Iterable[Any]) -> Iterator[Output]:
    for value in values:
        if isinstance(value, Output):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flattened(value)
        else:
            raise UsageError(
                f"fn gave a {type(value).__name__} among its Outputs. Give it an id too, with "
                "featstore.Output(id, value)."
            )

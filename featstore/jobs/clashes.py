"""Stops a job whose sources give one id twice, before it writes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise

import numpy as np

from featstore.errors import DuplicateIdError, quoted
from featstore.format.layout import Array
from featstore.format.row_ids import Strings, id_at, spelled
from featstore.runs import bounded_runs
from featstore.sources.items import SourceRows

Named = tuple[str, str] | SourceRows  # an id and where it comes from, or many of them
_Page = list[tuple[str, str]] | SourceRows

_SHOWN, _SUSPECTS = 5, 4096
_PAGE_IDS, _PAGE_BYTES = 4096, 2**18


def refuse_clashes(named: Callable[[], Iterable[Named]], advice: str) -> int:
    """Gives the number of ids. It takes 8 bytes for each, and none if all are numbered rows."""
    found, ranges = bytearray(), []
    for page in _pages(named()):
        if isinstance(page, SourceRows) and isinstance(page.ids, range):
            ranges.append(page.ids)
        else:
            found += _hashes(page).tobytes()
    ranges.sort(key=lambda ids: ids.start)
    if not found and all(one.stop <= other.start for one, other in pairwise(ranges)):
        return sum(map(len, ranges))
    for ids in ranges:
        found += spelled(ids).hashes().tobytes()
    hashes = np.frombuffer(found, np.uint64)
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    if len(repeats) and (origins := _origins(named(), repeats)):
        clashes = "; ".join(f"{quoted(id)} from {' and '.join(at)}" for id, at in origins)
        raise DuplicateIdError(
            f"{len(repeats):,} of the ids would be repeated: {clashes}. {advice}"
        )
    return len(hashes)


def _origins(named: Iterable[Named], repeats: Array) -> list[tuple[str, list[str]]]:
    """Of the first few ids that are repeated, and do not only share a hash."""
    origins: dict[str, list[str]] = {}
    for page in _pages(named):
        hashes = _hashes(page)
        is_suspect = repeats.take(repeats.searchsorted(hashes), mode="clip") == hashes
        for row in np.flatnonzero(is_suspect).tolist():
            id, origin = page[row] if isinstance(page, list) else _named_row(page, row)
            if len(origins) < _SUSPECTS:
                origins.setdefault(id, [])
            if id in origins and len(origins[id]) < _SHOWN:
                origins[id].append(origin)
    return [(id, at) for id, at in origins.items() if len(at) > 1][:_SHOWN]


def _named_row(block: SourceRows, row: int) -> tuple[str, str]:
    id = id_at(block.ids, row)
    return id, block.table.origin(id, int(block.numbers[row]))


def _pages(named: Iterable[Named]) -> Iterator[_Page]:
    for is_block, group in groupby(named, lambda one: isinstance(one, SourceRows)):
        if is_block:
            yield from (one for one in group if isinstance(one, SourceRows))
        else:
            pairs = (one for one in group if isinstance(one, tuple))
            yield from bounded_runs(pairs, lambda pair: len(pair[0]), _PAGE_IDS, _PAGE_BYTES)


def _hashes(page: _Page) -> Array:
    if isinstance(page, SourceRows):
        return (spelled(page.ids) if isinstance(page.ids, range) else page.ids).hashes()
    return Strings.of([id.encode(errors="surrogatepass") or b"\xff" for id, _ in page]).hashes()

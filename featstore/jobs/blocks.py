"""An item may stand for a block of rows, which is then one unit of work."""

from collections.abc import Container, Iterable, Iterator

from featstore.format.row_ids import texts_of
from featstore.jobs.worker import Item, Task
from featstore.sources.items import SourceRows


def ids_of_items(items: Iterable[Item]) -> Iterator[str]:
    for id, source in items:
        yield from texts_of(source.ids) if isinstance(source, SourceRows) else [id]


def without_sources(items: Iterable[Item]) -> list[Item]:
    """Enough for `ids_of_items`, and small."""
    return [(id, source if isinstance(source, SourceRows) else None) for id, source in items]


def unfinished(items: Iterable[Item], finished: Container[str]) -> Task:
    rest: Task = []
    for id, source in items:
        if not isinstance(source, SourceRows):
            rest += [(id, source)] * (id not in finished)
        elif rows := source.where([id not in finished for id in texts_of(source.ids)]):
            rest.append((rows.id, rows))
    return rest


def is_single(task: Task) -> bool:
    return len(task) == 1 and not (isinstance(task[0][1], SourceRows) and len(task[0][1]) > 1)


def split(task: Task) -> list[Task]:
    """Smaller tasks, among which a bad item has fewer others with it."""
    if len(task) == 1 and not is_single(task):
        return [[(half.id, half)] for half in task[0][1].halves()]
    return [[item] for item in task]

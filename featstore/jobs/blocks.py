"""Splits and filters a job's tasks, whose items may each be a whole `Group` under its first id."""

from collections.abc import Container, Iterable, Iterator

from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.jobs.worker import Item, Task


def size_of(item: Item) -> int:
    """Returns the number of ids that an item stands for."""
    return len(item[1]) if isinstance(item[1], Group) else 1


def ids_of_items(items: Iterable[Item]) -> Iterator[str]:
    for id, source in items:
        yield from texts_of(source.ids) if isinstance(source, Group) else [id]


def without_sources(items: Iterable[Item]) -> list[Item]:
    """Returns items that take little memory, and are still enough for `ids_of_items`."""
    return [(id, source if isinstance(source, Group) else None) for id, source in items]


def unfinished(items: Iterable[Item], finished: Container[str]) -> Task:
    rest: Task = []
    for id, source in items:
        if isinstance(source, Group):
            if group := source.select([own not in finished for own in texts_of(source.ids)]):
                rest.append((group.id(0), group))
        elif id not in finished:
            rest.append((id, source))
    return rest


def is_single(task: Task) -> bool:
    return sum(map(size_of, task)) == 1


def split(task: Task) -> list[Task]:
    """Returns smaller tasks, so that a bad item takes fewer others with it."""
    if len(task) == 1 and not is_single(task):
        return [[(half.id(0), half)] for half in task[0][1].halves()]
    return [[item] for item in task]

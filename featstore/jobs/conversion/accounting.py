"""Puts what a conversion does not store in its report."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from featstore.jobs.report import Failure, Report, log
from featstore.sources.items import LeftOut, Listed

T = TypeVar("T", bound=Listed)


def taken(found: Iterable[T | LeftOut], report: Report) -> Iterator[T]:
    for item in found:
        if not isinstance(item, LeftOut):
            yield item
        elif item.is_failure:
            fail(report, item.origin, item.reason)
        else:
            cause = f"{item.reason}. {item.advice}." if item.advice else item.reason
            report.left_out.append(Failure(item.origin, cause))


def fail(report: Report, id: str, cause: str) -> None:
    log.warning("%s", cause)
    report.failed.append(Failure(id, cause))

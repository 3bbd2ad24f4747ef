"""A pytest plugin that skips the tests which need a large package that is not installed."""

import re
from collections.abc import Generator
from typing import Any

import pytest

_LARGE = "torch|torchdata|lhotse|ray|transformers|accelerate|lightning|safetensors|datasets"
_MISSING = re.compile(f"No module named '({_LARGE})'")


def _skip_if_missing(report: Any, path: object) -> Any:
    if report.failed and (match := _MISSING.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"needs {match[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    return _skip_if_missing((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    return _skip_if_missing((yield), item.path)

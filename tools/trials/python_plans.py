"""Reads with the Python planners, which otherwise only explain the kernel's failures.

They must fail exactly where the kernel does, or an error would name the wrong cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from featstore.reading.pipeline import Pipeline
from featstore.reading.requests import Requests


class PlannedPipeline(Pipeline):
    plans_in_python = True


@contextmanager
def planning_in_python() -> Iterator[None]:
    def planned(requests: Requests, *rest: Any) -> Pipeline:
        return (Pipeline if requests.rows else PlannedPipeline)(requests, *rest)

    with patch("featstore.reading.read.Pipeline", planned):
        yield

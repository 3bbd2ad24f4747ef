"""Imports optional packages, and says what to install when one is missing."""

import importlib
from typing import Any

from featstore.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {error.name or module}: run `pip install '.[{extra}]'` "
            "in featstore's checkout."
        ) from error

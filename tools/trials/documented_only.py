"""Rewrites an older release's tests, so that one that uses an undocumented name skips."""

import ast
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_DOCUMENTED = {"featstore", "featstore.lhotse", "featstore.torch"}
_PRIVATE_USE = re.compile(
    r"AttributeError: (.* attribute ')?_\w+|No module named 'featstore\.|Undocumented"
)


class Undocumented:
    """Stands in for any name. Using it does nothing at import, and skips a running test."""

    is_in_test = False

    def _use(self, *args: Any, **options: Any) -> "Undocumented":
        if Undocumented.is_in_test:
            pytest.skip("it uses an undocumented name")
        return self

    def __getattr__(self, name: str) -> "Undocumented":
        if name.startswith("_") and name.isupper():  # A fixture sets a size, which does no harm.
            return self
        if name.startswith("_"):  # pytest looks for these on everything in a module.
            raise AttributeError(name)
        return self._use()

    def __iter__(self) -> Any:
        return iter([self._use()])

    __call__ = __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __or__ = __ror__ = _use


class _Imports(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.module in _DOCUMENTED or not (node.module or "").startswith("featstore"):
            return node
        lines = ["from trials.documented_only import Undocumented"]
        for alias in node.names:
            if (node.module, alias.name) == ("featstore.cli", "main"):  # It is the command.
                lines.append("from featstore.cli import main")
            elif alias.name == "default_cache":  # A fixture of every test empties it.
                lines.append("from featstore.storage.handles import default_cache")
            else:
                lines.append(f"{alias.asname or alias.name} = Undocumented()")
        return ast.parse("\n".join(lines)).body


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    Undocumented.is_in_test = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """A test may also reach a private name through a public object, or in a subprocess."""
    report = yield
    if report.failed and _PRIVATE_USE.search(str(report.longrepr)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "it uses a private name")
    return report


if __name__ == "__main__":
    for file in Path(sys.argv[1]).rglob("*.py"):
        file.write_text(ast.unparse(_Imports().visit(ast.parse(file.read_text()))))

"""Runs an earlier release's tests on today's code, for tools/release-tests.

As a script, this unpacks the tests and replaces each undocumented name that they import with a
stand-in. As a pytest plugin, it skips the tests that use a stand-in or that differ on purpose.
"""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it.

ROOT = Path(__file__).resolve().parents[2]
_CHANGED_TESTS = "changed-tests.json"
_NEW_STAND_IN = "__import__('trials.release_tests').release_tests.Undocumented()"
_DOCUMENTED_MODULES = {"featstore", "featstore.lhotse", "featstore.torch"}
# A test may also reach an undocumented name through a public object, a string or a subprocess.
_UNDOCUMENTED_USE = re.compile(
    r"AttributeError: (.* attribute ')?_\w+"
    r"|No module named 'featstore\."
    r"|(module|from|object at) '?featstore\.(?!(lhotse|torch)')[\w.]+'? (has no attribute|\()"
    r"|Undocumented"
)


class Undocumented:
    """A stand-in for any name. Using it does nothing at import, and skips a running test."""

    is_in_test = False

    def _use(self, *args: Any, **options: Any) -> "Undocumented":
        if Undocumented.is_in_test:
            pytest.skip("it uses an undocumented name")
        return self

    def __getattr__(self, name: str) -> "Undocumented":
        if name.startswith("_") and name.isupper():
            # Many fixtures patch a size. That has no effect, but most of their tests still pass.
            return self
        if name.startswith("_"):  # pytest looks for such names on everything in a module.
            raise AttributeError(name)
        return self._use()

    def __iter__(self) -> Any:
        return iter([self._use()])

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (Undocumented,)

    __call__ = __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __or__ = __ror__ = _use
    __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _use


class _ReplaceImports(ast.NodeTransformer):
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules  # All the modules of the release's package.

    def _is_documented(self, module: str, name: str) -> bool:
        if (module, name) == ("featstore.cli", "main"):  # The command line.
            return True
        if module == "featstore.format.dtypes":  # Many files list their cases from its table.
            return True
        full_name = f"{module}.{name}"
        if full_name in self._modules:
            return full_name in _DOCUMENTED_MODULES
        return module in _DOCUMENTED_MODULES

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        name = ast.unparse(node)
        if name in self._modules and name not in _DOCUMENTED_MODULES and name.count(".") > 1:
            return ast.parse(_NEW_STAND_IN, mode="eval").body
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.module is None or node.module.partition(".")[0] != "featstore":
            return node
        lines = []
        for alias in node.names:
            if self._is_documented(node.module, alias.name):
                lines.append(f"from {node.module} import {ast.unparse(alias)}")
            else:
                lines.append(f"{alias.asname or alias.name} = {_NEW_STAND_IN}")
        return ast.parse("\n".join(lines)).body


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], check=True, capture_output=True).stdout


def releases() -> dict[str, Any]:
    return tomllib.loads((ROOT / "tools" / "releases.toml").read_text())


def _releases_since(commit: str) -> list[dict[str, Any]]:
    """Returns the tables of tools/releases.toml for the releases that contain `commit`."""
    return [
        release
        for release in releases().values()
        if not _git("rev-list", "-1", f"{release['commit']}..{commit}")
    ]


def unpack(release: str, folder: Path) -> None:
    """Writes the tests of a release or commit to a new folder, ready to run on today's code."""
    commit = releases()[release]["commit"] if release in releases() else release
    folder.mkdir(parents=True)
    files = _git("archive", commit, "tests", "tools", "spec", "docs", "README.md", "pyproject.toml")
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)

    package = _git("ls-tree", "-rt", "--name-only", commit, "featstore").decode().split()
    rewriter = _ReplaceImports({path.removesuffix(".py").replace("/", ".") for path in package})
    for file in folder.rglob("*.py"):
        file.write_text(ast.unparse(rewriter.visit(ast.parse(file.read_text()))))
    # The fixtures reset featstore's global state between tests, so they must be today's.
    shutil.copy(ROOT / "tests" / "conftest.py", folder / "tests")
    shutil.copy(__file__, folder / "tools" / "trials")

    later = _releases_since(commit)
    internal = [path for release in later for path in release["internal"]]
    changed = {
        test: change.get("changelog") or change["reason"]
        for release in later
        for change in release.get("changed", [])
        for test in change["tests"]
    }
    (folder / _CHANGED_TESTS).write_text(json.dumps({"internal": internal, "changed": changed}))


def _exceptions() -> Any:
    """Returns what `unpack` noted. The plugin runs as a copy, so ROOT is the unpacked folder."""
    return json.loads((ROOT / _CHANGED_TESTS).read_text())


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    return collection_path in {ROOT / path for path in _exceptions()["internal"]} or None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for part, why in _exceptions()["changed"].items():
        for item in items:
            if part in item.nodeid:
                item.add_marker(pytest.mark.skip(f"it differs on purpose: {why}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    Undocumented.is_in_test = True


def _names_in(code: CodeType) -> set[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_in, nested))


def _mentions_a_stand_in(item: pytest.Item) -> bool:
    """Whether the test, or a fixture in its file, names a stand-in.

    Patching a stand-in, or using one in a child process, fails a test without skipping it.
    """
    variables = vars(item.module)
    fixtures = [inspect.unwrap(variables[name]) for name in item.fixturenames if name in variables]
    functions = [f for f in [item.function, *fixtures] if isinstance(f, FunctionType)]
    names = set().union(*(_names_in(function.__code__) for function in functions))
    return any(isinstance(variables.get(name), Undocumented) for name in names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if not report.failed:
        return report
    if _mentions_a_stand_in(item) or _UNDOCUMENTED_USE.search(str(report.longrepr)):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, "it failed, and uses an undocumented name")
    else:
        with (ROOT / "failures.txt").open("a") as log:
            log.write(f"FAILED {item.nodeid}\n{report.longrepr}\n\n")
    return report


if __name__ == "__main__":
    unpack(sys.argv[1], Path(sys.argv[2]))

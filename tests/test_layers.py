"""Imports point down the layers of docs/architecture.md, never up."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "featstore"
LAYERS = [
    "__main__", "__init__", "cli", "lhotse", "torch", "commands", "conversion", "extraction",
    "jobs", "store", "loading", "reader", "writer", "reading", "external", "archive", "storage",
    "codecs", "native", "format", "runs", "arguments", "extras", "errors", "version",
]  # fmt: skip


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            if parts[0] == "featstore":
                yield parts[1] if parts[1:] and parts[1] in LAYERS else "__init__"


def test_imports_point_down():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), layer, path.name)
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
    }
    assert len(edges) > 100
    assert [edge for edge in edges if LAYERS.index(edge[0]) > LAYERS.index(edge[1])] == []

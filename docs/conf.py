"""Sphinx's settings for the site, which `tools/site` builds from the pages as they are."""

import re
from pathlib import Path

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

from featstore.version import VERSION

project = "featstore"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/api.rst", "spec/**.md"]
# Sphinx searches every folder that is not excluded, and follows symbolic links. The Wine prefix
# in build/ has a link to the root of the file system.
exclude_patterns = ["build", ".*"]

myst_heading_anchors = 4
default_role = "code"  # Docstrings mark code as Markdown does.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autoclass_content = "both"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 100
autodoc_typehints = "none"  # With their aliases spelled out, they would bury the names.
add_module_names = False

html_theme = "furo"
html_title = f"featstore {VERSION}"
html_show_copyright = html_copy_source = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Makes the side bar from the tables under "The manual" in the README."""
    if name != root_doc:
        return
    listed = []
    tables = source[0].partition("## The manual")[2]
    for caption, rows in re.findall(r"^\| (.*?) \|.*\n\| ---.*\n((?:\|.*\n)+)", tables, re.M):
        pages = re.findall(r"\]\((\S+?)\.(?:md|rst)\)", rows)
        source[0] += _hidden_list(caption, pages)
        listed += pages
    root = Path(app.srcdir)
    spec = (path.relative_to(root).with_suffix("").as_posix() for path in root.glob("spec/**/*.md"))
    source[0] += _hidden_list("Parts of the format", sorted(set(spec) - set(listed)))


def _hidden_list(caption: str, pages: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    for language in ("hex", "bits"):  # The tests find the spec's examples by these names.
        app.add_lexer(language, TextLexer)

"""Options that several commands share, and the functions that parse their values."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click


def with_value(flags: str, metavar: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Declares an option that takes a value. `flags` has click's names, with spaces between."""
    return click.option(*flags.split(), metavar=metavar, help=help, **settings)


def flag(flags: str, help: str) -> Callable[[Any], Any]:
    return click.option(*flags.split(), is_flag=True, help=help)


def ending_in(*suffixes: str) -> Callable[[str], str]:
    def file(name: str) -> str:
        if not name.endswith(suffixes):
            raise click.BadParameter(f"the name must end in {' or '.join(suffixes)}.")
        return name

    return file


def plain_path(path: str) -> str:
    """Refuses what other tools take for standard output, and Kaldi's `ark:FILE`."""
    if re.fullmatch(r"-|(ark|scp)(,\w+)*:.*", path):
        raise click.BadParameter(
            f"it takes a plain path, and cannot be a stream. For that very name, write ./{path}"
        )
    return path


def _pairs(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter(f"it takes {param.metavar}.")
    return dict(pair.partition("=")[::2] for pair in pairs)


def _json_pairs(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> object:
    parsed = _pairs(ctx, param, pairs)
    for name in parsed.keys() - {"key", "secret", "token"}:
        with suppress(ValueError):
            parsed[name] = json.loads(parsed[name])
    return parsed


as_json = flag("--json as_json", "Print the report as JSON.")
storage_options = with_value(
    "--storage-option storage_options",
    "NAME=VALUE",
    "An fsspec option for URLs, such as endpoint_url=... The value may be JSON.",
    multiple=True,
    callback=_json_pairs,
)
map_prefix = with_value(
    "--map-prefix",
    "OLD=NEW",
    "Look under NEW for files that a manifest or scp names under OLD.",
    multiple=True,
    callback=_pairs,
)

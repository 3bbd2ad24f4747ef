"""The `featstore` command. One file for each subcommand, which only parses and prints."""

import importlib
import logging
import sqlite3
import sys
import warnings
from typing import Any

import click

from featstore.cli.printing import plain, safe_stdout
from featstore.errors import (
    DuplicateIdError,
    FeatstoreError,
    FeatstoreWarning,
    UsageError,
    storage_error,
)
from featstore.jobs.interrupts import noting_interrupts
from featstore.native import kernel
from featstore.storage.location import redact
from featstore.version import VERSION

COMMANDS = (
    "demo",
    "extract",
    "convert",
    "export",
    "verify",
    "recover",
    "index",
    "remove",
    "compact",
    "relocate",
    "info",
    "ls",
    "stats",
    "plot",
)
_AFTER_INTERRUPT = {
    **dict.fromkeys(("extract", "convert"), "What was written is kept: the same command resumes."),
    **dict.fromkeys(("remove", "compact"), "The store is sound: the same command finishes."),
    "export": "An export that is incomplete is not kept: run it again.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if cmd_name in ("info", "ls", "stats", "plot"):
            return getattr(importlib.import_module("featstore.cli.inspection"), cmd_name)  # type: ignore[no-any-return]
        command: click.Command = importlib.import_module(f"featstore.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Bad input ends in one line, never in a traceback."""
        log, handler = logging.getLogger("featstore"), _LogHandler()
        log.addHandler(handler)
        try:
            with noting_interrupts(), safe_stdout(), warnings.catch_warnings():
                warnings.simplefilter("default", FeatstoreWarning)
                warnings.showwarning = lambda message, *_, **__: _tell(f"Warning: {message}")
                return super().invoke(ctx)
        except KeyboardInterrupt:
            _tell(f"Interrupted. {_AFTER_INTERRUPT.get(ctx.invoked_subcommand or '', '')}".strip())
            ctx.exit(130)
        except sqlite3.OperationalError as error:  # Only temporary files are databases.
            _tell(f"Error: cannot use a temporary file: {error}. Set TMPDIR to a folder with room.")
            ctx.exit(1)
        except (FeatstoreError, OSError, MemoryError) as error:
            if isinstance(error, OSError) and error.filename:
                error = storage_error(str(error.filename), "use it", error)
            _tell(f"Error: {str(error) or 'out of memory.'}")
            is_usage = isinstance(error, UsageError) and not isinstance(error, DuplicateIdError)
            ctx.exit(2 if is_usage else 1)
        finally:
            log.removeHandler(handler)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(record.getMessage())


def _tell(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(plain(redact(message)), sys.stderr)  # above the progress bar, if there is one
    sys.stderr.flush()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message=f"featstore %(version)s ({kernel.describe()})")
def main() -> None:
    """Chunked, compressed storage for machine-learning features.

    The exit status is 0 for success, 1 for damage, failed items or unreadable input, and 2 for
    wrong usage.
    """

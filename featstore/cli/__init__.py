"""The `featstore` command. Its subcommands only parse arguments and print results."""

import importlib
import logging
import sqlite3
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import click

from featstore import system
from featstore.cli.printing import SafeStdout, plain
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

# The module that defines each command, as the function `NAME_command`. It is imported on use.
COMMANDS = {
    "demo": "featstore.cli.demo",
    "extract": "featstore.cli.jobs",
    "convert": "featstore.cli.jobs",
    "export": "featstore.cli.stores",
    "verify": "featstore.cli.stores",
    "recover": "featstore.cli.stores",
    "index": "featstore.cli.upkeep",
    "remove": "featstore.cli.upkeep",
    "compact": "featstore.cli.upkeep",
    "relocate": "featstore.cli.upkeep",
    "info": "featstore.cli.inspection",
    "ls": "featstore.cli.inspection",
    "stats": "featstore.cli.inspection",
    "plot": "featstore.cli.inspection",
}
_AFTER_INTERRUPT = {
    **dict.fromkeys(("extract", "convert"), "What was written is kept: the same command resumes."),
    **dict.fromkeys(("remove", "compact"), "The store is sound: the same command finishes."),
    "export": "An export that is incomplete is not kept: run it again.",
}


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        system.prepare_output()
        # On Windows click would expand every pattern as a file's, even one of ids or of datasets.
        return super().main(*args, **options, windows_expand_args=False)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(COMMANDS[cmd_name])
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Runs a subcommand. An expected error ends in one line, never in a traceback."""
        log, handler = logging.getLogger("featstore"), _LogHandler()
        log.addHandler(handler)
        stdout: Any = SafeStdout(sys.stdout)
        try:
            with noting_interrupts(), redirect_stdout(stdout), warnings.catch_warnings():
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


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(VERSION, message=f"featstore %(version)s ({kernel.describe()})")
def main() -> None:
    """Chunked, compressed storage for machine-learning features.

    The exit status is 0 for success, 1 for damage, failed items or unreadable input, and 2 for
    wrong usage.
    """

"""The commands that fill a store: `extract` and `convert`."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from featstore.audio.filterbank import KINDS, Filterbank
from featstore.cli import options
from featstore.cli.options import flag, with_value
from featstore.cli.printing import aligned, end_job, size, some
from featstore.codecs.arrays import CODEC_NAMES
from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.errors import UsageError, quoted
from featstore.format.limits import MAX_TICK_POWER
from featstore.jobs.conversion.converting import convert
from featstore.jobs.extraction.from_audio import WHISPER_TICK_POWER, AudioJob
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES
from featstore.jobs.report import ConversionReport, Report
from featstore.sources.choices import ID_RULES, read_ids
from featstore.storage.location import Location

_FILTERBANK = ("features", "bins", "sample_rate", "coefficients")
_EXECUTION = ("jobs", "timeout", "shard", "archive_bytes", "ray", "replace", "sync", "prune")
_SUBSETS = ("select", "exclude", "datasets", "columns")
_CODEC = click.Choice(CODEC_NAMES)
_TICK_POWER = click.IntRange(-MAX_TICK_POWER, MAX_TICK_POWER)
_FIELD_SETTINGS: dict[str, Any] = {
    "codec": _CODEC,
    "tick_power": _TICK_POWER,
    "relative_error": click.FLOAT,
    "chunk_frames": click.INT,
    "time_axis": click.INT,
}


def _store(path: str) -> str:
    if path.lower().endswith(".lca") and not os.path.isdir(path):
        raise click.BadParameter("a job fills a folder of archives, not one. Leave out the .lca.")
    return options.plain_path(path)


def _bytes(text: object) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(i?)B?", str(text), re.IGNORECASE)):
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".find(match[2].upper()))


def _channel(text: str) -> int | str:
    if text != "mean" and not text.isdecimal():
        raise click.BadParameter("it is a number from 0, or mean.")
    return text if text == "mean" else int(text)


def _speeds(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        speeds = tuple(map(float, text.split(",")))
        if len(set(speeds)) == len(speeds) and all(0.1 <= speed <= 10 for speed in speeds):
            return speeds
    raise click.BadParameter("it is a list of different factors from 0.1 to 10, as 0.9,1.0,1.1.")


_JOB_OPTIONS = [
    with_value("-o --output", "STORE", "The store to fill.", type=_store),
    with_value("-j --jobs", "N", "Worker processes.", type=click.IntRange(0), default=1),
    with_value(
        "--relative-error",
        "R",
        "Give each vector a step of its own, so that it errs by at most R of its norm.",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
    ),
    with_value(
        "--chunk-frames",
        "N",
        "Frames in a chunk. Fewer make short crops faster, and the store larger.",
        type=click.IntRange(1),
    ),
    with_value(
        "--archive-size archive_bytes",
        "SIZE",
        "Start a new archive at this size, such as 500MB.",
        type=_bytes,
        default=f"{DEFAULT_ARCHIVE_BYTES / 2**30:g}GiB",
    ),
    flag("--replace", "New values take the place of ids that the store has."),
    with_value("--ray", "ADDRESS", "Run on this Ray cluster, such as auto."),
    options.map_prefix,
    options.storage_options,
    options.as_json,
]


def _job_options(command: Any) -> Any:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


def _job_fields(report: Report) -> dict[str, str]:
    """Returns the lines that `extract` and `convert` both print."""
    bits = f", {8 * report.stored_bytes / report.values:.2f} bits a value" if report.values else ""
    fields = {
        "written": f"{report.written:,} item(s), {size(report.stored_bytes)}{bits}",
        "already there": f"{report.skipped:,}",
        "failed": f"{len(report.failed):,}",
    }
    if report.stopped_early:
        fields["failed"] += ", then stopped early"
    if report.replaced:
        fields["replaced"] = f"{report.replaced:,}"
    if report.orphaned:
        named = f"{report.orphaned:,}, such as {', '.join(map(quoted, report.orphaned_ids))}"
        if report.pruned:
            fields["removed"] = named
        else:
            fields["no longer in the sources"] = f"{named}. --prune removes them."
    if report.packed:
        fields["packed as rows"] = f"{report.packed:,}"
    if report.other_shards:
        advice = "Run every shard on these same sources to store them."
        fields["left to other shards"] = f"{report.other_shards:,}. {advice}"
    return fields


@click.command("extract")
@click.argument("sources", nargs=-1, required=True, metavar="AUDIO...")
@_job_options
@click.option("--features", type=click.Choice(KINDS), default="fbank")
@with_value("--bins", "N", "Mel bins.  [default: 80, or 23 for mfcc]", type=int)
@with_value("--coefficients", "N", "MFCCs in a frame.", default=13)
@with_value("--sample-rate", "HZ", "Resample to this.", default=16_000)
@with_value("--channel", "N", "The channel to use, or mean.  [default: 0]", type=_channel)
@with_value("--segments", "FILE", "Kaldi's list of segments, for a wav.scp.")
@flag("--run-pipes", "Run the commands in a wav.scp, as Kaldi does, with bash.")
@with_value(
    "--speed speeds", "FACTORS", "A copy at each, as in 0.9,1.0,1.1.", type=_speeds, default="1.0"
)
@flag("--dry-run", "Give the hours and estimate the size. Write nothing.")
@click.option(
    "--codec", type=_CODEC, default="auto", help="auto is lilcom. grid is smaller and faster."
)
@with_value(
    "--tick-power",
    "N",
    f"Round to multiples of 2**N.  [default: {SPEECH_TICK_POWER}; whisper: {WHISPER_TICK_POWER}]",
    type=_TICK_POWER,
)
@with_value("--timeout", "SECONDS", "Fail a recording that takes longer.", type=float)
@with_value("--shard", "K/N", "Do one of N parts, as a job of a Slurm array.")
@flag("--sync", "Compute again where the audio or its labels changed.")
@flag("--prune", "Remove the stored ids that AUDIO no longer has.")
def extract_command(
    output: str | None, channel: int | str | None, dry_run: bool, as_json: bool, **settings: Any
) -> None:
    """Compute features of audio, as Lhotse's Fbank and Mfcc or Whisper do.

    AUDIO is a file, folder, glob pattern or URL, a Kaldi data folder or wav.scp, a Lhotse
    manifest of recordings or cuts, or a NeMo manifest. A file's id is its stem. Run the same
    command again to resume.
    """
    if output is None and not dry_run:
        raise click.MissingParameter(param_hint="'-o' / '--output'", param_type="option")
    if dry_run and settings["prune"]:
        raise UsageError(
            "a dry run does not look at the store, so it cannot show what --prune would remove. "
            "A run without --prune counts those ids, and removes nothing."
        )
    execution = {name: settings.pop(name) for name in _EXECUTION}
    filterbank = Filterbank(**{n: settings.pop(n) for n in _FILTERBANK}, channel=channel or 0)
    job = AudioJob(filterbank=filterbank, is_channel_chosen=channel is not None, **settings)
    if output is None or dry_run:
        found = job.estimate()
        hours = f"about {found.hours:,.2f}" if found.hours_are_estimated else f"{found.hours:,.2f}"
        fields = {"utterances": f"{found.total:,}", "hours": hours}
        end_job(found, as_json, aligned(fields | {"size": f"about {size(found.stored_bytes)}"}))
    else:
        report = job.run(output, **execution)
        end_job(report, as_json, aligned(_job_fields(report)))


def _parse_fields(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, dict[str, Any]]:
    fields: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, _, pairs = text.rpartition(":")  # A name may have colons, and a setting has none.
        for pair in pairs.split(","):
            setting, equals, value = (part.strip() for part in pair.partition("="))
            setting = setting.replace("-", "_")
            if not (name and equals and setting in _FIELD_SETTINGS):
                raise click.BadParameter(
                    f"{text!r} is not NAME:SETTING=VALUE, with one of the settings "
                    f"{', '.join(_FIELD_SETTINGS)}."
                )
            if setting in fields.setdefault(name, {}):
                raise click.BadParameter(f"the field {name!r} is given {setting} twice.")
            fields[name][setting] = _FIELD_SETTINGS[setting].convert(value, param, ctx)
    return fields


def _parse_names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [name for names in csv.reader(texts, skipinitialspace=True) for name in names]


@click.command("convert")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@_job_options
@click.option(
    "--codec",
    type=_CODEC,
    default="auto",
    help="auto changes no value. lilcom and grid round floats to their own step, or a safe one.",
)
@with_value("--tick-power", "N", "Round floats to multiples of 2**N.", type=_TICK_POWER)
@with_value(
    "--field fields",
    "NAME:SETTING=VALUE",
    "Recode one field of samples, as in hidden:relative_error=0.025 or "
    "mel:codec=grid,tick_power=-4. The other settings are chunk_frames and time_axis.",
    multiple=True,
    callback=_parse_fields,
)
@flag("--dry-run", "Show the arrays that would result; suggest options.")
@with_value("--datasets", "PATTERN", "Take only matching datasets.", multiple=True)
@with_value("--samples", "PATTERN", "Make a sample of each matching HDF5 group; / is each file.")
@with_value(
    "--columns", "A,B", "Take only these columns of a table.", multiple=True, callback=_parse_names
)
@click.option("--id-from", type=click.Choice(ID_RULES), help="What an array's id is made of.")
@with_value("--names", "DATASET", "Take the ids of a dataset's parts from this one.")
@flag("--rows", "Make an array of each row.")
@with_value("--lengths", "DATASET", "Cut a matrix by these lengths.")
@with_value("--length-column", "N", "The column of --lengths to use.", type=int)
@with_value("--bounds", "DATASET", "Cut a matrix by these start and end pairs.")
@with_value("--ends", "DATASET", "Cut a matrix at these end indexes.")
@flag("--inclusive-ends", "Each end is its item's last row.")
@with_value("--time-axis", "N", "The axis that slices and batches use.", type=int)
@flag("--transpose", "Reverse the axes, as MATLAB files need.")
@with_value("--id-column", "NAME", "The column with each row's id.")
@with_value("--attr-column attr_columns", "NAME", "Keep a column as an attribute.", multiple=True)
@with_value("--ids", "FILE", "Take only the ids in this file, one to a line.")
@with_value("--select", "PATTERN", "Take only the ids that match.")
@with_value("--exclude", "PATTERN", "Leave out the ids that match.", multiple=True)
@with_value("--rename", "FILE", "Lines of an old and a new id.")
@flag("--trust-pt", "Load PyTorch files, which are pickles.")
def convert_command(output: str | None, ids: str | None, as_json: bool, **settings: Any) -> None:
    """Convert legacy archives, manifests or stores to a store.

    SOURCE is HDF5, a Kaldi ark or scp, npy, npz, llc, parquet, Arrow, safetensors, a PyTorch file,
    a Lhotse manifest or Shar, a store, or a folder, glob pattern or URL of those. Sources are never
    changed. No value changes unless you ask for rounding. Run the same command again to resume.
    """
    if ids is not None:
        settings["ids"] = read_ids(Location(ids, settings["storage_options"]))
    report = convert(dest=output, **settings)
    is_subset = bool(ids) or any(map(settings.get, _SUBSETS))
    end_job(report, as_json, _plan(report) if settings["dry_run"] else _result(report, is_subset))


def _plan(report: ConversionReport) -> Iterator[str]:
    lines = [f"{one['id']}  {_describe(one)}  {size(one['bytes'])}" for one in report.planned]
    noun = "samples" if any("fields" in one for one in report.planned) else "arrays"
    yield from some(f"{report.total:,} {noun}, with {report.values:,} values in all", lines)
    yield from some("Options that may suit this layout", report.suggestions)


def _describe(planned: dict[str, Any]) -> str:
    if "fields" in planned:
        return ", ".join(f"{name}: {_describe(one)}" for name, one in planned["fields"].items())
    return f"{planned['shape']}  {planned['dtype']}" if "shape" in planned else str(planned["kind"])


def _result(report: ConversionReport, is_subset: bool) -> Iterator[str]:
    fields = _job_fields(report) | {"sources": size(report.source_bytes)}
    is_whole = not (is_subset or report.skipped or report.failed)
    if is_whole and report.source_bytes > report.stored_bytes > 0:
        saved = report.source_bytes - report.stored_bytes
        fields["saved"] = f"{size(saved)}, {saved / report.source_bytes:.0%}"
    fields["largest error"] = f"{report.largest_error:g}"
    if report.worst_id is not None:
        worst = f"{report.largest_relative_error:.2%}, in {report.worst_id!r}"
        fields["largest relative error"] = worst
    if report.manifests:
        fields["manifests"] = ", ".join(report.manifests)
        fields["need featstore"] = f"{report.need_featstore:,} arrays"
        if report.need_featstore:
            fields["need featstore"] += " (add `import featstore.lhotse` to load them)"
    yield from aligned(fields)
    yield from some("Advice", report.suggestions)

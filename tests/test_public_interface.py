"""A program that was written against a release keeps working: public_interface.txt only grows.

After adding to the interface, run this file as a script to record it.
"""

import dataclasses
import inspect
from pathlib import Path

import click

import featstore
import featstore.lhotse
import featstore.torch
from featstore.cli import COMMANDS, main
from featstore.external.choices import Choices

RECORD = Path(__file__).with_name("public_interface.txt")
DUNDERS = (
    "__init__",
    "__call__",
    "__getitem__",
    "__getitems__",
    "__contains__",
    "__enter__",
    "__iter__",
    "__len__",
)


def parameters(name, function):
    """One line for each, so that adding an optional one changes no line."""
    yield name
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(listed):
        place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "keyword"
        yield f"{name}({parameter.replace(annotation=parameter.empty)}) {place}"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        return
    is_made_by_users = kind.__name__ not in ("Store", "Batches", "Loader")
    for member, value in inspect.getmembers(kind):
        owner = next(base for base in kind.__mro__ if member in vars(base) or base is object)
        is_public = not member.startswith("_") or member in DUNDERS[not is_made_by_users :]
        if is_public and owner.__module__.startswith("featstore"):
            label = f"{name}.{member}"
            yield from parameters(label, value) if inspect.isfunction(value) else [label]


def interface():
    for module in (featstore, featstore.lhotse, featstore.torch):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(label, value)
            else:
                yield from parameters(label, value) if callable(value) else [label]
    yield from (
        f"featstore.convert({field.name}=) keyword" for field in dataclasses.fields(Choices)
    )
    for name in COMMANDS:
        for parameter in main.get_command(click.Context(main), name).params:
            need = "required" if parameter.required else "optional"
            yield from (f"$ featstore {name} {flag} {need}" for flag in parameter.opts)


def test_the_interface_is_the_recorded_one():
    assert list(interface()) == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in interface()))

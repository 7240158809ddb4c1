"""Writes options.md from the commands and the settings, and chart-values.md from the chart."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from voxmesh.core.device_defaults import EXTRA_LARGE_CARD
from voxmesh.core.settings import PREFIX, Settings
from voxmesh_services.cli import main

DOCS = Path(__file__).parent
VALUES = DOCS.parent / "deploy/helm/voxmesh/values.yaml"
NOTICE = "<!-- docs/generate.py writes this page. Edit its source, and run `python docs/generate.py`. -->"
OPTIONS_INTRODUCTION = """\
# Options

This page lists every command and option. [Running](running.md#options) explains how flags, variables and the config
file combine. MODEL is `cascade` (the default), a hub name or a folder.
"""
SETTINGS_INTRODUCTION = """\
## Settings

A setting's key in the config file is its flag's name with underscores, such as `http_port`. `serve` and `stage` take
`model` as their argument. A default marked * differs [on a large GPU](running.md#defaults-by-device).
"""
VALUES_INTRODUCTION = """\
# Chart values

These are the values of the Helm chart, and [Kubernetes](kubernetes.md) explains how to install it. The keys under
`defaults` apply to every pod, and `gateway` and `stages.NAME` can override them. A key with a Kubernetes name, such
as `tolerations`, means what it means there.
"""
Row = Sequence[str]


def code(value: Any) -> str:
    return f"`{value}`"


def table(header: Row, rows: Iterable[Row]) -> str:
    all_rows = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in all_rows)


def described(name: str, help_text: str | None) -> str:
    if not help_text:
        raise ValueError(f"{name} has no description")
    return as_markdown(help_text)


def as_markdown(help_text: str) -> str:
    """Put flags and URLs in code spans, so that they are neither typeset nor linked."""
    pattern = r"`[^`]*`|(?<![\w-])--[a-z][a-z-]*|https?://\S*\w"
    one_line = " ".join(help_text.split())
    return re.sub(pattern, lambda match: code(match[0].strip("`")), one_line)


def flag_of(setting: str) -> str:
    return code("--" + setting.replace("_", "-"))


def literal_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is dict:
        return []
    return [choice for argument in get_args(annotation) for choice in literal_choices(argument)]


def with_choices(description: str, choices: Sequence[str]) -> str:
    """Add the choices to a description that does not name them all."""
    if all(re.search(rf"\b{choice}\b", description) for choice in choices):
        return description
    return f"{description} Choices: {', '.join(map(code, choices))}."


def setting_rows() -> Iterator[Row]:
    for name, field in Settings.model_fields.items():
        default = ",".join(field.default) if isinstance(field.default, list) else field.default
        is_unset = default is False or default in (None, "", {})
        shown_default = "" if is_unset else code(default) + ("*" if name in EXTRA_LARGE_CARD else "")
        description = with_choices(described(flag_of(name), field.description), literal_choices(field.annotation))
        yield f"{flag_of(name)}<br>{code(PREFIX + name.upper())}", shown_default, description


def is_setting(option: click.Option) -> bool:
    """A command may have an option of its own with a setting's name, as `bench --voice` is."""
    field = Settings.model_fields.get(option.name or "")
    return bool(field and field.description and (option.help or "").startswith(field.description))


def option_row(option: click.Option) -> Row:
    names = ", ".join(map(code, option.opts)) + (f"<br>{code(option.envvar)}" if option.envvar else "")
    default = option.to_info_dict()["default"]
    choices = option.type.choices if isinstance(option.type, click.Choice) else ()
    return names, code(default) if default else "", with_choices(described(names, option.help), choices)


def settings_sentence(taken: Sequence[str]) -> str:
    """Name the settings that a command takes, or those that it does not, whichever list is shorter."""
    others = [name for name in Settings.model_fields if name not in taken and name != "model"]
    if len(taken) <= len(others):
        return f"It takes these [settings](#settings): {', '.join(map(flag_of, taken))}.\n"
    return f"It takes every [setting](#settings) except {', '.join(map(flag_of, others))}.\n"


def command_section(name: str, command: click.Command) -> Iterator[str]:
    arguments = [piece for piece in command.collect_usage_pieces(click.Context(command)) if piece != "[OPTIONS]"]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    yield f"### {name}\n"
    yield f"{code(' '.join(['voxmesh', name, *arguments]))}\n"
    yield described(f"voxmesh {name}", command.help) + "\n"
    yield table(("Option", "Default", "Description"), (option_row(each) for each in options if not is_setting(each)))
    if taken := [option.name for option in options if is_setting(option)]:
        yield settings_sentence(taken)


def options_page() -> str:
    context = click.Context(main)
    settings = table(("Flag and variable", "Default", "Description"), setting_rows())
    parts = [NOTICE + "\n", OPTIONS_INTRODUCTION, SETTINGS_INTRODUCTION, settings, "## Commands\n"]
    for name in main.list_commands(context):
        parts += command_section(name, main.get_command(context, name))
    return "\n".join(parts)


def comment_on(lines: Sequence[str], line_number: int) -> str:
    """The comment lines just above this line, and the comment at its end."""
    above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[:line_number]))
    trailing = re.findall(r" (# .*)", lines[line_number])
    comments = [re.sub(r"^ *#( --)?", "", line).strip() for line in [*reversed(list(above)), *trailing]]
    return " ".join(comments)


def value_rows(values: CommentedMap, lines: Sequence[str], prefix: str = "") -> Iterator[Row]:
    """A map that is written as a block gives a row for its comment, if it has one, and the rows of its keys."""
    for key, value in values.items():
        description = as_markdown(comment_on(lines, values.lc.key(key)[0]))
        if isinstance(value, CommentedMap) and value and not value.fa.flow_style():
            if description:
                yield f"**{code(prefix + key)}**", "", description
            yield from value_rows(value, lines, f"{prefix}{key}.")
        else:
            yield code(prefix + key), code(json.dumps(value)), description


def values_page(values_text: str) -> str:
    rows = value_rows(YAML().load(values_text), values_text.splitlines())
    return "\n".join([NOTICE + "\n", VALUES_INTRODUCTION, table(("Value", "Default", "Description"), rows)])


if __name__ == "__main__":
    (DOCS / "options.md").write_text(options_page())
    (DOCS / "chart-values.md").write_text(values_page(VALUES.read_text()))

"""Prints a line for each name, flag, setting, route and field that the importable capcritic offers to users.

It runs under earlier releases too, so it uses only what they all have. Its argument is a running service's URL.
"""

import inspect
import sys
import typing
from importlib import import_module

import httpx
import typer.main
from pydantic import BaseModel

from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.services.cli.main import app
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe, builtin_recipes

MODULES = ("capcritic", "capcritic.adapters", "capcritic.client", "capcritic.compat")


def command_lines(command, path):
    for parameter in command.params:
        if parameter.param_type_name == "option":
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"flag {path} {flag}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"command {path} {name}"
        yield from command_lines(subcommand, f"{path} {name}")


def setting_lines(settings, prefix=""):
    for name, value in settings:
        if isinstance(value, BaseModel):
            yield from setting_lines(value, f"{prefix}{name}.")
        else:
            yield f"setting {prefix}{name}"


def http_lines(url):
    openapi = httpx.get(f"{url}/openapi.json").json()
    for route, methods in openapi["paths"].items():
        for method, operation in methods.items():
            yield f"route {method} {route}"
            for parameter in operation.get("parameters", ()):
                yield f"query {route} {parameter['name']}"
    for name, schema in openapi["components"]["schemas"].items():
        for field in schema.get("properties", ()):
            yield f"field {name} {field}"


def member_names(kind):
    names = {*dir(kind), *getattr(kind, "__annotations__", ())}
    return [name for name in names if not name.startswith("_") and not hasattr(BaseModel, name)]


def keyword_lines(function, path):
    if inspect.isfunction(function):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield f"keyword {path} {parameter.name}"
            for keywords in typing.get_args(parameter.annotation):
                for name in getattr(keywords, "__optional_keys__", ()):
                    yield f"keyword {path} {name}"


def python_lines(module):
    for name in module.__all__:
        exported = getattr(module, name)
        yield f"python {module.__name__} {name}"
        yield from keyword_lines(exported, name)
        if inspect.isclass(exported):
            yield from keyword_lines(exported.__init__, name)
            for member in member_names(exported):
                yield f"member {name} {member}"
                yield from keyword_lines(getattr(exported, member, None), f"{name}.{member}")


def main():
    lines = [
        *command_lines(typer.main.get_command(app), "capcritic"),
        *setting_lines(Recipe()),
        *http_lines(sys.argv[1]),
    ]
    lines += [f"reward {name}" for name in BUILT_IN]
    lines += [f"recipe {name}" for name in builtin_recipes()]
    lines += [f"keyword train {name}" for name in TrainOptions.model_fields]
    for module in MODULES:
        lines += python_lines(import_module(module))
    print("\n".join(lines))


if __name__ == "__main__":
    main()

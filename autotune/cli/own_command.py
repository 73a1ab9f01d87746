"""The user's own training command, after `--`."""

from typing import Any

import typer
from typer.core import TyperCommand


class TakesOwnCommand(TyperCommand):
    """A command for which whatever follows `--` is the user's own training command."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        if "--" not in args:
            return super().parse_args(context, args)
        separator = args.index("--")
        context.meta["command"] = args[separator + 1 :]
        return super().parse_args(context, args[:separator])


def own_command(context: typer.Context) -> dict[str, list[str]]:
    """Gives the key of the job that holds that command, if there is one."""
    return {"command": context.meta["command"]} if "command" in context.meta else {}

"""A typed call from the tuner into a worker.

The tuner must not import a worker's code, which needs torch. So both sides import the `Call`, and mypy holds the
caller and the function that answers to its two types.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_ANSWERING: dict[str, Callable[[Any], Any]] = {}  # by the call's name; each takes and gives plain data


@dataclass(frozen=True)
class Call(Generic[Request, Reply]):
    """One thing that a worker can be asked, with the types of the request and of the reply."""

    name: str
    module: str  # where a function is marked with `answered_by`
    request_type: type[Request]
    reply_type: type[Reply]

    def answered_by(self, function: Callable[[Request], Reply]) -> Callable[[Request], Reply]:
        """Marks the function that a worker runs for this call."""

        def on_plain_data(request: Any) -> Any:
            reply = function(TypeAdapter(self.request_type).validate_python(request))
            return TypeAdapter(self.reply_type).dump_python(reply)

        _ANSWERING[self.name] = on_plain_data
        return function

    def message(self, request: Request) -> dict[str, Any]:
        """Gives the plain data that `answer` takes in the worker."""
        return {
            "name": self.name,
            "module": self.module,
            "request": TypeAdapter(self.request_type).dump_python(request),
        }

    def read_reply(self, reply: Any) -> Reply:
        """Turns the plain data that `answer` gave back into the reply's type."""
        return TypeAdapter(self.reply_type).validate_python(reply)


def answer(message: dict[str, Any]) -> Any:
    """Runs a call in the worker, and gives its reply as plain data."""
    importlib.import_module(message["module"])
    return _ANSWERING[message["name"]](message["request"])

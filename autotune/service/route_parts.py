"""What the routes share: reading a request's body, and checking it."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request

from autotune.inputs.text import file_limits
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.service.queue_runner import QueueRunner
from autotune.service.request_body import Sent, as_bad_input, read_body
from autotune.spec.units import format_size

Checked = TypeVar("Checked")

# A report holds users' text, so it gets an origin of its own.
SANDBOX = {"Content-Security-Policy": "sandbox allow-scripts", "X-Content-Type-Options": "nosniff"}


async def _bytes(request: Request) -> bytes:
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > file_limits.MAX_BYTES:
            raise HTTPException(413, f"The request is larger than {format_size(file_limits.MAX_BYTES)}.")
    return bytes(received)


RawBody = Annotated[bytes, Depends(_bytes)]


def _parsed(body: RawBody) -> Sent:
    return read_body(body)


Body = Annotated[Sent, Depends(_parsed)]


def takes(schema: dict[str, Any], status: int = 201) -> dict[str, Any]:
    """Gives the options of a route that reads its own body, so that the OpenAPI docs still show its schema."""
    content = {kind: {"schema": schema} for kind in ("application/json", "application/yaml")}
    return {"status_code": status, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def checked(check: Callable[[], Checked], runner: QueueRunner) -> Checked:
    """Runs a check that reads files or asks the Hub. One that hangs must not keep the service from stopping."""
    try:
        return wait_for(as_bad_input()(check), lambda: runner.is_closing)
    except GaveUp:
        raise HTTPException(503, "The service is stopping. Submit this again once it is back.") from None

"""A job as JSON, for another process or another machine, and what is needed to talk to that machine."""

import ipaddress
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from autotune.inputs.command.script_files import scripts_digest
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job, job_content, parse_job
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.workload import Factory

if TYPE_CHECKING:
    import httpx

Answer = TypeVar("Answer")

_LOCAL_KEYS = ("out", "server")
_POLL_SECONDS = 0.1


class GaveUp(Exception):
    """A call had not returned by the time that its caller had to stop waiting."""


def pack_job(inputs: Inputs) -> Config:
    """Gives the job as JSON, with the content of its files in place of their names."""
    job = inputs.job
    content = {key: value for key, value in job_content(job).items() if key not in _LOCAL_KEYS}
    if job.command:  # the script itself stays, so the other end can at least tell that it has the same
        content["scripts"] = scripts_digest(job.command)
    elif inputs.factory:
        content["factory"] = inputs.factory.model_dump()
    elif isinstance(job.model, str) and Path(job.model).exists():
        content["model"] = inputs.model
    content["space"] = {"knobs": inputs.listing}
    if job.base is not None:
        content["base"] = inputs.base
    return content


def unpack_job(content: Config) -> Job:
    """Reads what `pack_job` gave, or a job's plain keys."""
    keys = dict(content)
    keys.pop("scripts", None)
    factory = keys.pop("factory", None)
    if factory is not None:
        try:
            keys["model"] = Factory.model_validate(factory)
        except ValidationError:
            raise BadInput("factory: is not one that autotune.tune packed. Submit it with tune(server=...).") from None
    return parse_job(keys)


def http_client(url: str, **options: Any) -> "httpx.Client":
    """Makes a client for `url`. On loopback it ignores the environment's proxies, which cannot reach this machine's."""
    import httpx

    # A client that is given a transport reads no proxy variable, and still reads those that name certificates.
    transport = httpx.HTTPTransport() if is_loopback(httpx.URL(url).host) else None
    return httpx.Client(transport=transport, **options)


def is_loopback(host: str) -> bool:
    """Tells whether a host's name or address means this machine. So does 0.0.0.0, which `serve` may print."""
    name = host.lower().removesuffix(".")
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def wait_for(call: Callable[[], Answer], must_give_up: Callable[[], bool]) -> Answer:
    """Gives what `call` gives, or raises `GaveUp`. The call then goes on unheeded, so it must write no file.

    A library's own timeouts do not do: they cover neither a slow file system, nor DNS, nor an answer that trickles in.
    """
    answer: Future[Answer] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)  # an executor's thread would keep the process from ending
    thread.start()
    while True:
        thread.join(_POLL_SECONDS)
        if answer.done():
            return answer.result()
        if must_give_up():
            raise GaveUp

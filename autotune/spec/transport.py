"""A job as JSON, for another process or another machine."""

from pathlib import Path

from pydantic import ValidationError

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.inputs import Inputs
from autotune.spec.job import Job, job_content, parse_job
from autotune.spec.script_files import scripts_digest
from autotune.spec.workload import Factory

_OF_THIS_MACHINE = ("out", "server")


def pack_job(inputs: Inputs) -> Config:
    """With the content of its files in place of their names."""
    job = inputs.job
    content = {key: value for key, value in job_content(job).items() if key not in _OF_THIS_MACHINE}
    if job.command:  # the script itself stays, so the other end can at least tell that it has the same
        content["scripts"] = scripts_digest(job.command)
    elif inputs.factory:
        content["factory"] = inputs.factory.model_dump()
    elif isinstance(job.model, str) and Path(job.model).exists():
        content["model"] = inputs.model
    return content | {"space": {"knobs": inputs.listing}} | ({} if job.base is None else {"base": inputs.base})


def unpack_job(content: Config) -> Job:
    keys = {key: value for key, value in content.items() if key != "scripts"}
    if (factory := keys.pop("factory", None)) is not None:
        try:
            keys["model"] = Factory.model_validate(factory)
        except ValidationError:
            raise BadInput("factory: is not one that autotune.tune packed. Submit it with tune(server=...).") from None
    return parse_job(keys)

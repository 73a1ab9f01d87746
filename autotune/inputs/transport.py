"""A job as JSON, for another process or another machine."""

from pathlib import Path

from pydantic import ValidationError

from autotune.inputs.command.script_files import scripts_digest
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job, job_content, parse_job
from autotune.inputs.own_code import own_code_digest
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.workload import Factory

_LOCAL_KEYS = ("out", "server")


def pack_job(inputs: Inputs) -> Config:
    """Gives the job as JSON, with the content of its files in place of their names."""
    job = inputs.job
    content = {key: value for key, value in job_content(job).items() if key not in _LOCAL_KEYS}
    if job.command:  # the script itself stays, so the other end can at least tell that it has the same
        content["scripts"] = scripts_digest(job.command)
    elif inputs.factory:
        content["factory"] = inputs.factory.model_dump()
    elif isinstance(job.model, str) and Path(job.model).exists():
        code_digest = own_code_digest(job, inputs.model)
        if code_digest:  # a folder with code stays too, as a script does
            content["model_code"] = {"digest": code_digest, "config": inputs.model}
        else:
            content["model"] = inputs.model
    content["space"] = {"knobs": inputs.listing}
    if job.base is not None:
        content["base"] = inputs.base
    return content


def unpack_job(content: Config) -> Job:
    """Reads what `pack_job` gave, or a job's plain keys."""
    keys = dict(content)
    keys.pop("scripts", None)
    keys.pop("model_code", None)
    factory = keys.pop("factory", None)
    if factory is not None:
        try:
            keys["model"] = Factory.model_validate(factory)
        except ValidationError:
            raise BadInput("factory: is not one that autotune.tune packed. Submit it with tune(server=...).") from None
    return parse_job(keys)

"""What a submitted job may do. The service's working directory is its `files` folder."""

import json
import math
import os
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.base.accelerate_file import ForbiddenLink
from autotune.inputs.base.base_file import read_base
from autotune.inputs.command.script_files import scripts_digest
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.inputs.job_values import as_list
from autotune.inputs.space_file import named_spaces
from autotune.inputs.sweep import Sweep, SweepFile, parse_sweep
from autotune.inputs.sweep_jobs import MAX_JOBS
from autotune.inputs.text.document import Document
from autotune.inputs.transport import pack_job, unpack_job
from autotune.inputs.validation import with_plain_keys
from autotune.launch.sites import check_ranks, site_of
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.trial import OFF_IN_TRIALS
from autotune.spec.units import MIB, format_size

THE_SERVICES_OWN = ("out", "ray_address", "nvme_path", "warm_start", "server")
_RUN_CODE = ("command", "factory", "python")
NEED_ALLOW_CODE = (*_RUN_CODE, "trust_remote_code")
_ENDINGS_OF_PATHS = ("path", "file", "dir", "directory", "folder", "paths", "files", "dirs")
_NAMES_ANOTHER_MODEL = "backbone"  # transformers reads the config at the path or Hub id that this key gives
_MAX_SWEEP_BYTES = 32 * MIB  # each job is stored with its files, so what the jobs share counts once for each


class Forbidden(BadInput):
    """A submitted job asks for something that the service's operator has not allowed."""


@dataclass(frozen=True)
class Admission:
    """The operator's rules, by which every submitted job and sweep is checked."""

    allow_code: bool = False
    webhook_hosts: tuple[str, ...] = ()
    ray_address: str | None = None
    nvme_path: str | None = None
    max_job_seconds: float | None = None

    @property
    def own_keys(self) -> Config:
        """The job keys that the service sets for every job."""
        return {"ray_address": self.ray_address, "nvme_path": self.nvme_path}

    def job(self, content: Config, has_trials: bool = True) -> tuple[str, Config]:
        """Checks a job, and gives its name and content. That has its files in it, so what runs is what was checked.

        A job without trials is only estimated, so it may name more GPUs than the service has.
        """
        content = with_plain_keys(content, Job.model_fields)  # first, so that no spelling gets past the rules
        try:
            inputs = Inputs.read(self._checked(content, has_trials))
        except OSError as error:
            raise BadInput(f"A file that the job names cannot be read ({error.strerror}). Check its name.") from None
        for key, text in _texts(inputs.model):
            if key.rpartition(".")[2] == _NAMES_ANOTHER_MODEL:
                _check_inside(f"model: {key}", text)
        if inputs.job.command and content.get("scripts") not in (None, scripts_digest(inputs.job.command)):
            raise BadInput("command: the script in the service's files folder differs from yours. Copy yours there.")
        packed = pack_job(inputs)
        if content.get("model_code") not in (None, packed.get("model_code")):
            raise BadInput("model: its folder in the service's files folder differs from yours. Copy yours there.")
        if inputs.model.get("auto_map") and inputs.job.model == inputs.model and not self.allow_code:
            raise _needs_code("model: its auto_map names code of its own")
        return inputs.model_name, packed

    def sweep(self, document: Document) -> Sweep:
        """Checks a sweep and each of its jobs."""
        keys = with_plain_keys(document.content, {*SweepFile.model_fields, *Job.model_fields}, document.place)
        document = Document(document.name, keys, document.places)
        _refuse_own_keys(document.content)
        _check_size(_bytes_when_spelt_out(keys))
        sweep = parse_sweep(document, None, "sweep")
        host = urllib.parse.urlsplit(sweep.webhook).hostname if sweep.webhook else None
        if host and host not in map(str.lower, self.webhook_hosts):
            raise Forbidden(f"webhook: the service may not call {host}. Start it with --webhook-host {host}.")
        jobs = {}
        stored_bytes = 0
        for name, content in sweep.jobs.items():
            try:
                jobs[name] = self.job(content)[1]
            except BadInput as error:
                raise type(error)(f"job {name}: {error}") from None
            stored_bytes += len(json.dumps(jobs[name]))
            _check_size(stored_bytes)
        return sweep.model_copy(update={"jobs": jobs})

    def _checked(self, content: Config, has_trials: bool) -> Job:
        _refuse_own_keys(content)
        for key in _RUN_CODE:
            if content.get(key) is not None and not self.allow_code:
                raise _needs_code(f"{key}: runs code")
        job = unpack_job(content)
        if job.trust_remote_code and not self.allow_code:
            raise _needs_code("trust_remote_code: runs the model's own code")
        if has_trials:
            check_ranks(job.gpus, site_of(self.ray_address, os.environ))
        for key in ("model", "base", "space"):
            name = getattr(job, key)
            is_ours = key == "space" and isinstance(name, str) and name in named_spaces()
            if isinstance(name, str) and not is_ours:
                _check_inside(key, name)
        if content.get("model_code") and not Path(str(job.model)).exists():  # or its name would pass for a Hub id
            raise BadInput(
                "model: its folder, which has its code, is not in the service's files folder. Copy it there."
            )
        if isinstance(job.base, dict):
            self._check_config(job.base)
        if job.base is None:
            return job
        base = _read_base(job.base)
        self._check_config(base)
        return job.model_copy(update={"base": base})

    def _check_config(self, config: Config) -> None:
        used = {key: value for key, value in config.items() if key not in OFF_IN_TRIALS}
        for key, text in _texts(used):
            if key.lower().endswith(_ENDINGS_OF_PATHS) and text not in ("", "none", self.nvme_path):
                raise Forbidden(f"base: {key}: a submitted job cannot name a path of the server. Remove this key.")


def _refuse_own_keys(content: Config) -> None:
    for key in THE_SERVICES_OWN:
        if content.get(key) is not None:
            raise Forbidden(f"{key}: a submitted job cannot choose this. Leave it out.")


def _bytes_when_spelt_out(sweep: Config) -> float:
    """Estimates the size of a sweep's jobs without making them, which for a huge sweep would take long."""
    entries = as_list(sweep.get("jobs") or [{}])
    matrix = sweep.get("matrix")
    axes = [as_list(values) for values in matrix.values()] if isinstance(matrix, dict) else []
    count = len(entries) * math.prod(len(axis) for axis in axes)
    if not 1 <= count <= MAX_JOBS:  # such a sweep is refused for that
        return 0
    shared = {key: value for key, value in sweep.items() if key not in ("jobs", "matrix")}
    # A job has one value from each of these lists.
    return count * sum(len(str(choices)) / len(choices) for choices in ([shared], entries, *axes))


def _check_size(sweep_bytes: float) -> None:
    if sweep_bytes > _MAX_SWEEP_BYTES:
        raise BadInput(f"jobs: with their files they are larger than {format_size(_MAX_SWEEP_BYTES)}. Split the sweep.")


def _read_base(base: str | Config) -> Config:
    """Gives a base config's content. An Accelerate config may name a file, which must be inside too."""
    try:
        return read_base(base, may_read=is_inside).config
    except ForbiddenLink as error:
        raise Forbidden(f"base: {error} It is outside the service's files folder: copy it there.") from None


def _check_inside(key: str, name: str) -> None:
    """Refuses a path outside the files folder. A Hub id passes, because as a path it is one within the folder."""
    paths = (Path(name), Path(name, "config.json"))  # either may be a link that leads out
    if not all(map(is_inside, paths)):
        raise Forbidden(f"{key}: '{name}' is outside the service's files folder. Give its content in the job instead.")


def is_inside(path: Path) -> bool:
    """Tells whether a path lies in the files folder, with links followed."""
    return str(path).isprintable() and Path(os.path.realpath(path)).is_relative_to(Path.cwd())


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Gives every text in a config, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)


def _needs_code(what: str) -> Forbidden:
    return Forbidden(f"{what}, which this service does not allow. Start it with --allow-code.")

"""The fields of the page's form. Those of a job come from its schema, so a new key appears there by itself."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from autotune.inputs.job import job_keys
from autotune.inputs.job_schema import job_schema
from autotune.inputs.space_file import named_spaces
from autotune.predict.gpu_table import GPUS
from autotune.service.admission import NEED_ALLOW_CODE, THE_SERVICES_OWN, Admission, is_inside
from autotune.spec.data import Data

_MAIN_KEYS = ("model", "command", "seq_len", "global_batch", "gpus", "memory", "time", "space", "base", "gpu")
_SWEEP_KEYS = {
    "name": "What the list calls it.",
    "cron": "When it starts: minute, hour, day, month and weekday, like 0 22 * * mon-fri.",
    "until": "The time of day by which the GPUs are free again, like 07:00.",
    "timezone": "The zone of those two, like Europe/Paris (default: the service's).",
}
_CONFIG_ENDINGS = (".json", ".yaml", ".yml")
_MAX_DEPTH = 3  # as in models/Qwen/Qwen2-7B
_MAX_FOLDERS = 2000  # files/ may hold a data set
_MAX_CHOICES = 200


class FormField(Data):
    """One key that the form asks for."""

    key: str
    description: str
    group: Literal["main", "more", "sweep"]
    choices: list[str] = []  # to pick from, though other values may be typed


class JobForm(Data):
    """The keys that this service accepts, and the models that it has."""

    fields: list[FormField]
    models: list[str]  # in files/


def job_form(admission: Admission) -> JobForm:
    """Makes the form. The service's working directory is its `files` folder."""
    models, configs = _in_files()
    choices = {"model": models, "base": configs, "space": list(named_spaces()), "gpu": list(GPUS)}
    refused = THE_SERVICES_OWN if admission.allow_code else THE_SERVICES_OWN + NEED_ALLOW_CODE
    keys = job_keys()
    shapes = job_schema()["properties"]
    fields = [FormField(key=key, description=text, group="sweep") for key, text in _SWEEP_KEYS.items()]
    for key in dict.fromkeys((*_MAIN_KEYS, *shapes)):
        if key in refused:
            continue
        if "enum" in shapes[key]:  # which has other spellings too, where the option's help has each value once
            choices[key] = (keys[key].metavar or "true|false").split("|")
        group: Literal["main", "more"] = "main" if key in _MAIN_KEYS else "more"
        fields.append(FormField(key=key, description=keys[key].description, group=group, choices=choices.get(key, [])))
    return JobForm(fields=fields, models=models)


def _in_files() -> tuple[list[str], list[str]]:
    """Gives the models' folders, and the other files that may be DeepSpeed configs."""
    models, configs = [], []
    for folder, files in itertools.islice(_walk(), _MAX_FOLDERS):
        if folder.parts and "config.json" in files:
            models.append(str(folder))
        else:
            configs += [str(folder / name) for name in files if name.endswith(_CONFIG_ENDINGS)]
    return _usable(models), _usable(configs)


def _walk() -> Iterator[tuple[Path, list[str]]]:
    for name, subfolders, files in os.walk(".", followlinks=True):
        folder = Path(name)
        visible = [each for each in subfolders if not each.startswith(".") and is_inside(folder / each)]
        subfolders[:] = sorted(visible) if len(folder.parts) < _MAX_DEPTH else []
        yield folder, files


def _usable(names: list[str]) -> list[str]:
    return [name for name in sorted(names)[:_MAX_CHOICES] if is_inside(Path(name))]

"""Puts a run's folder in order before the run goes on in it."""

import os
from pathlib import Path

from autotune.spec.data import Data
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial
from autotune.store.damage import make_way, read_if_sound, set_aside
from autotune.store.run_folder import REPORTS, RunFolder, StoredSpace, read_record

_FILES: dict[str, type[Data]] = {"result.json": Outcome, "setup.json": Setup, "space.json": StoredSpace}


def repair(folder: RunFolder) -> list[str]:
    """Sets aside what is damaged, and restores what result.json has a copy of. Gives a sentence for each step.

    The rest needs no copy: the space follows from the job, the result from the records, and a record from its trial.
    """
    records, setup = folder.records(), folder.stored_setup()
    steps = make_way(folder.path, "ds_config.json", *REPORTS)
    steps += [set_aside(path, folder.path) for path in _damaged_files(folder) + _damaged_trials(folder, records)]
    if records and setup and not (folder.path / "setup.json").exists():
        folder.save_setup(setup)
        steps.append("setup.json was restored from result.json.")
    for record in records:
        trial_folder = folder.trial_folder(record.number)
        if (trial_folder / "record.json").exists():
            continue
        if record.finished:
            steps.append(f"The record of trial {record.number} was restored from result.json.")
        if record.finished or not (trial_folder / "trial.json").exists():
            trial_folder.mkdir(parents=True, exist_ok=True)
            folder.save_record(record)
    return steps


def _damaged_files(folder: RunFolder) -> list[Path]:
    damaged = []
    for name, kind in _FILES.items():
        path = folder.path / name
        if os.path.lexists(path) and not read_if_sound(path, kind):
            damaged.append(path)
    trials = folder.path / "trials"
    if os.path.lexists(trials) and not trials.is_dir():
        damaged.append(trials)
    return damaged


def _damaged_trials(folder: RunFolder, records: list[Record]) -> list[Path]:
    known = {record.number for record in records}
    damaged = []
    for path in folder.trial_folders():
        if not path.is_dir():
            damaged.append(path)
        elif int(path.name) not in known:
            # A later trial takes its number, and would write over its logs. A kill can leave it without any.
            if any(path.glob("*.log")) or any(os.path.lexists(path / name) for name in ("record.json", "trial.json")):
                damaged.append(path)
        else:
            if os.path.lexists(path / "record.json") and not read_record(path):
                damaged.append(path / "record.json")
            if os.path.lexists(path / "trial.json") and not read_if_sound(path / "trial.json", Trial):
                damaged.append(path / "trial.json")
    return damaged

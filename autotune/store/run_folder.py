"""One run on disk. Its records are the truth: everything else is rebuilt from them."""

import contextlib
import io
import itertools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from autotune.inputs.command.words import words_to_store
from autotune.inputs.identity import command_as_released, short_hash, without_secrets
from autotune.spec.atomic import write_json
from autotune.spec.data import Candidate, Config, Data, Value
from autotune.spec.errors import BadInput
from autotune.spec.outcome import FORMAT, Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial
from autotune.store.damage import make_way, read_if_sound, set_aside
from autotune.store.stored import Damaged, locked, read_stored, read_stored_json

REPORTS = ("trials.csv", "report.html")
_OUTPUTS = ("result.json", "ds_config.json", *REPORTS, "setup.json", "space.json", "trials")
_SPARE_JOB = ".job.json"  # nothing else in the folder tells for certain whose trials these are


class StoredSpace(Data):
    """What a run searches, as the job gave it. It is stored as space.json."""

    format: int = FORMAT
    knobs: dict[str, list[Value]]
    baseline: Candidate
    set: Candidate


class RunFolder:
    """The files of one run. docs/formats.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextlib.contextmanager
    def claimed(self, identity: Config) -> Iterator[None]:
        """Holds the folder for one job, and refuses it if it holds another."""
        with locked(self.path, "run"):
            self._check_job(identity)
            self._save_job(identity)
            logs = self.log("")
            if os.path.lexists(logs) and not logs.is_dir():
                set_aside(logs, self.path)
            logs.mkdir(exist_ok=True)
            yield

    def differences(self, identity: Config) -> list[str]:
        """Gives the keys in which the folder's job, if that is known, differs from this one."""
        stored = self._stored_job()
        if stored is None:
            return []
        stored, identity = without_secrets(stored), without_secrets(identity)
        if stored.get("command") == command_as_released(identity.get("command")):
            identity = identity | {"command": stored.get("command")}
        # A key that a later release added is left out of a job that does not set it.
        return [key for key in identity | stored if (stored.get(key) or None) != (identity.get(key) or None)]

    def _stored_job(self) -> Config | None:
        job = _read_job(self.path / "job.json")
        return _read_job(self.path / _SPARE_JOB) if job is None else job

    def _save_job(self, identity: Config) -> None:
        for path in (self.path / "job.json", self.path / _SPARE_JOB):
            if os.path.lexists(path) and _read_job(path) is None:
                set_aside(path, self.path)
            write_json(path, {"format": FORMAT, "job": without_secrets(identity)})

    def _check_job(self, identity: Config) -> None:
        if self._stored_job() is None:
            self._check_without_a_job(identity)
            return
        changed = self.differences(identity)
        if changed and self.has_trials():
            raise BadInput(
                f"out: {self.path} holds a different job (it differs in {', '.join(changed)}). "
                "Give another --out, or the same job to resume."
            )
        if changed:  # nothing has run, so a corrected job may take the folder over
            self.forget_setup()

    def _check_without_a_job(self, identity: Config) -> None:
        if self.path.name.endswith(f"-{short_hash(identity)}"):  # a default folder's name vouches for its job
            return
        if self.has_trials() and self.stored_setup():
            raise BadInput(
                f"out: the job.json of {self.path} is missing or damaged, so its trials may be another job's. "
                f"Restore that file, or start from what they found: give another --out, and --warm-start {self.path}"
            )
        if os.path.lexists(self.path / "job.json"):
            raise BadInput(f"out: {self.path} is not a run folder, and its job.json would be lost. Give another.")
        self._check_nothing_is_lost()

    def _check_nothing_is_lost(self) -> None:
        for name in _OUTPUTS:
            if name == "report.html" and (self.path / "plan.json").exists():
                continue  # the run's takes the place of a plan's
            if (self.path / name).exists():
                raise BadInput(f"out: {self.path} is not a run folder, and its {name} would be lost. Give another.")

    def stored_command(self) -> list[str] | None:
        """Gives the words of the job's command, if it has one and they are known."""
        words = (self._stored_job() or {}).get("command")
        return words_to_store([str(word) for word in words]) if isinstance(words, list) else None

    def log(self, name: str) -> Path:
        """Gives the path of one of the run's logs."""
        return self.path / "logs" / name

    def stored_setup(self) -> Setup | None:
        """Gives the setup, if need be from its copy in the result. None if the run never had one, or has lost it."""
        setup = read_if_sound(self.path / "setup.json", Setup)
        if setup:
            return setup
        outcome = self.sound_outcome()
        return outcome.setup if outcome else None

    def forget_setup(self) -> None:
        """Removes the setup and the space, which the next start then works out afresh."""
        for name in ("setup.json", "space.json"):
            if (self.path / name).is_file():
                (self.path / name).unlink()

    def save_setup(self, setup: Setup) -> None:
        """Stores the run's setup."""
        write_json(self.path / "setup.json", setup)

    def save_space(self, space: StoredSpace) -> None:
        """Stores what the run searches."""
        write_json(self.path / "space.json", space)

    def stored_space(self) -> StoredSpace | None:
        """Gives what the run searches, or None if it never got so far, or has lost it."""
        return read_if_sound(self.path / "space.json", StoredSpace)

    def trial_folder(self, number: int) -> Path:
        """Gives the folder of a trial."""
        return self.path / "trials" / f"{number:04}"

    def begin_trial(self, number: int, trial: Trial) -> None:
        """Stores a trial before it starts, so that one which is cut off is known."""
        folder = self.trial_folder(number)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "ds_config.json", trial.ds_config)
        write_json(folder / "trial.json", trial)

    def save_record(self, record: Record) -> None:
        """Stores a trial's record."""
        write_json(self.trial_folder(record.number) / "record.json", record)

    def has_trials(self) -> bool:
        """Tells whether a trial has ever begun here."""
        return bool(self.trial_folders() or _records_in(self.sound_outcome()))

    def records(self) -> list[Record]:
        """Gives every trial so far. A lost record comes from its copy in the result, or else its trial was cut off."""
        records = _records_in(self.sound_outcome())
        for folder in self.trial_folders():
            number = int(folder.name)
            record = read_record(folder) or records.get(number) or _cut_off(folder)
            if record:
                records[number] = record
        return [records[number] for number in sorted(records)]

    def save_outcome(self, outcome: Outcome) -> None:
        """Stores the outcome, and the winner's config beside it."""
        make_way(self.path, "ds_config.json", "result.json")
        if outcome.best:
            write_json(self.path / "ds_config.json", outcome.best.ds_config)
        else:  # an earlier best may since have failed its confirmation
            (self.path / "ds_config.json").unlink(missing_ok=True)
        write_json(self.path / "result.json", outcome)

    def has_outcome(self) -> bool:
        """Tells whether an outcome has been saved."""
        return (self.path / "result.json").is_file()

    def outcome(self) -> Outcome:
        """Gives the outcome as it was saved."""
        if not self.has_outcome():
            fix = "Run the same command again to finish it" if self.trial_folders() else "Give a run's --out folder"
            raise BadInput(f"{self.path} has no result.json. {fix}.")
        return read_stored(self.path / "result.json", Outcome)

    def sound_outcome(self) -> Outcome | None:
        """Gives the outcome as it was saved, or None if it is missing or damaged."""
        return read_if_sound(self.path / "result.json", Outcome)

    def has_newer_trials_than(self, outcome: Outcome | None) -> bool:
        """Tells whether a trial has ended that the outcome does not know."""
        recorded = {int(folder.name) for folder in self.trial_folders() if (folder / "record.json").exists()}
        return bool(recorded - _records_in(outcome).keys())

    def packed_trials(self) -> bytes:
        """Gives the trials' folders as a zip file."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in self.path.glob("trials/*/[!.]*"):
                archive.write(path, path.relative_to(self.path / "trials"))
        return packed.getvalue()

    def take_trials(self, packed: bytes) -> None:
        """Unpacks the trials of a run that was made elsewhere. An earlier run in this folder moves to earlier/N."""
        if self.trial_folders():
            places = (self.path / "earlier" / str(number) for number in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.mkdir(parents=True)
            for name in _OUTPUTS:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(self.path / "trials")  # which keeps every name inside that folder

    def trial_folders(self) -> list[Path]:
        """Gives whatever has the name of a trial's folder, in order."""
        folders = [folder for folder in self.path.glob("trials/*") if folder.name.isdecimal()]
        return sorted(folders, key=lambda folder: int(folder.name))


def read_record(trial_folder: Path) -> Record | None:
    """Gives the record in a trial's folder, or None if it is missing or damaged."""
    record = read_if_sound(trial_folder / "record.json", Record)
    return record if record and record.number == int(trial_folder.name) else None


def _cut_off(trial_folder: Path) -> Record | None:
    trial = read_if_sound(trial_folder / "trial.json", Trial)
    if not trial:
        return None
    return Record(number=int(trial_folder.name), status="interrupted", reason="cut off", **trial.record_fields())


def _records_in(outcome: Outcome | None) -> dict[int, Record]:
    if not outcome:
        return {}
    return {record.number: record for record in (*outcome.trials, *outcome.confirmation)}


def _read_job(path: Path) -> Config | None:
    try:
        job = read_stored_json(path).get("job")
    except Damaged:
        return None
    return job if isinstance(job, dict) and job else None

"""One run on disk. Its records are the truth: everything else is rebuilt from them."""

import contextlib
import io
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.atomic import write_json
from autotune.spec.data import Candidate, Config, Data, Value
from autotune.spec.errors import BadInput
from autotune.spec.outcome import FORMAT, Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial
from autotune.store.stored import locked, read_if_stored, read_stored, read_stored_json

_OUTPUTS = ("result.json", "ds_config.json", "trials.csv", "report.html", "setup.json", "space.json", "trials")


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
            write_json(self.path / "job.json", {"format": FORMAT, "job": identity})
            self.log("").mkdir(exist_ok=True)
            yield

    def differences(self, identity: Config) -> list[str]:
        """Gives the keys in which the folder's job, if it has one, differs from this one."""
        if not (self.path / "job.json").exists():
            return []
        stored = read_stored_json(self.path / "job.json")
        if "job" not in stored:
            raise BadInput(f"out: {self.path} is not a run folder, and its job.json would be lost. Give another.")
        # A key that a later release added is left out of a job that does not set it.
        old, keys = stored["job"], identity | stored["job"]
        return [key for key in keys if (old.get(key) or None) != (identity.get(key) or None)]

    def _check_job(self, identity: Config) -> None:
        if not (self.path / "job.json").exists():
            self._check_nothing_is_lost()
            return
        changed = self.differences(identity)
        if changed and self._trial_folders():
            raise BadInput(
                f"out: {self.path} holds a different job (it differs in {', '.join(changed)}). "
                "Give another --out, or the same job to resume."
            )
        if changed:  # nothing has run, so a corrected job may take the folder over
            for name in ("setup.json", "space.json"):
                (self.path / name).unlink(missing_ok=True)

    def _check_nothing_is_lost(self) -> None:
        for name in _OUTPUTS:
            if name == "report.html" and (self.path / "plan.json").exists():
                continue  # the run's takes the place of a plan's
            if (self.path / name).exists():
                raise BadInput(f"out: {self.path} is not a run folder, and its {name} would be lost. Give another.")

    def stored_command(self) -> list[str] | None:
        """Gives the words of the job's command, if it has one."""
        if not (self.path / "job.json").exists():
            return None
        words: list[str] | None = read_stored_json(self.path / "job.json").get("job", {}).get("command")
        return words

    def log(self, name: str) -> Path:
        """Gives the path of one of the run's logs."""
        return self.path / "logs" / name

    def stored_setup(self) -> Setup | None:
        """Gives the run's setup, or None if it never got so far."""
        return read_if_stored(self.path / "setup.json", Setup)

    def save_setup(self, setup: Setup) -> None:
        """Stores the run's setup."""
        write_json(self.path / "setup.json", setup)

    def save_space(self, space: StoredSpace) -> None:
        """Stores what the run searches."""
        write_json(self.path / "space.json", space)

    def stored_space(self) -> StoredSpace | None:
        """Gives what the run searches, or None if it never got so far."""
        return read_if_stored(self.path / "space.json", StoredSpace)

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

    def records(self) -> list[Record]:
        """Gives every trial so far. One that began and left no record was cut off."""
        records = []
        for folder in self._trial_folders():
            if (folder / "record.json").exists():
                records.append(read_stored(folder / "record.json", Record))
            elif (folder / "trial.json").exists():
                fields = read_stored(folder / "trial.json", Trial).record_fields()
                records.append(Record(number=int(folder.name), status="interrupted", reason="cut off", **fields))
        return records

    def save_outcome(self, outcome: Outcome) -> None:
        """Stores the outcome, and the winner's config beside it."""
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
            fix = "Run the same command again to finish it" if self._trial_folders() else "Give a run's --out folder"
            raise BadInput(f"{self.path} has no result.json. {fix}.")
        return read_stored(self.path / "result.json", Outcome)

    def has_newer_trials_than(self, outcome: Outcome | None) -> bool:
        """Tells whether a trial has ended that the outcome does not know."""
        known = {record.number for record in (*outcome.trials, *outcome.confirmation)} if outcome else set()
        recorded = {int(folder.name) for folder in self._trial_folders() if (folder / "record.json").exists()}
        return bool(recorded - known)

    def packed_trials(self) -> bytes:
        """Gives the trials' folders as a zip file."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in self.path.glob("trials/*/[!.]*"):
                archive.write(path, path.relative_to(self.path / "trials"))
        return packed.getvalue()

    def take_trials(self, packed: bytes) -> None:
        """Unpacks the trials of a run that was made elsewhere. An earlier run in this folder moves to earlier/N."""
        if self._trial_folders():
            places = (self.path / "earlier" / str(number) for number in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.mkdir(parents=True)
            for name in _OUTPUTS:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(self.path / "trials")  # which keeps every name inside that folder

    def _trial_folders(self) -> list[Path]:
        folders = [folder for folder in self.path.glob("trials/*") if folder.name.isdecimal()]
        return sorted(folders, key=lambda folder: int(folder.name))

"""How a sweep went: the content of summary.json, which is also what it resumes from."""

from typing import Literal

from autotune.spec.data import Candidate, Data
from autotune.spec.outcome import FORMAT, SpeedUp


class Change(Data):
    """How a job's answer differs from the last run's. The two were timed apart, so a few percent mean nothing."""

    status_before: str
    tokens_per_s_before: float | None
    speed_ratio: float | None
    knobs: dict[str, tuple[object, object]]  # those that differ: before, and now
    versions: dict[str, tuple[str | None, str | None]]
    job_keys: list[str]  # in which the job itself differs


class JobSummary(Data):
    """One job's line in the summary."""

    name: str
    status: Literal["waiting", "ok", "nothing_fits", "interrupted", "failed"] = "waiting"
    reason: str | None = None
    wants_more_time: bool = False
    seconds: float = 0.0
    trials: int = 0
    tokens_per_s: float | None = None
    peak_bytes: int | None = None
    speed_up: SpeedUp | None = None
    confirmed: bool = False
    knobs: Candidate = {}
    versions: dict[str, str] = {}
    job: dict[str, object] = {}
    change: Change | None = None

    @property
    def has_answer(self) -> bool:
        """Whether the job needs no further start."""
        return self.status in ("ok", "nothing_fits")


class SweepSummary(Data):
    """One run of a sweep, with a line for each job."""

    format: int = FORMAT
    name: str
    status: Literal["running", "ok", "failed", "interrupted"]  # failed: some job has no answer
    started_at: float  # Unix time
    deadline: float
    ended_at: float | None = None
    last_run: str | None = None  # its folder, within this one
    jobs: list[JobSummary]
    notes: list[str] = []

    @property
    def is_finished(self) -> bool:
        """Whether the run has come to its end, with or without every answer."""
        return self.status in ("ok", "failed")

"""How a sweep went: the content of summary.json, which is also what it resumes from."""

from typing import Literal

from autotune.spec.data import Candidate, Data
from autotune.spec.outcome import FORMAT, SpeedUp


class Change(Data):
    """Since the sweep's last run. The two speeds are from different times, so a few percent mean nothing."""

    status_before: str
    tokens_per_s_before: float | None
    speed_ratio: float | None
    knobs: dict[str, tuple[object, object]]  # those that differ: before, and now
    versions: dict[str, tuple[str | None, str | None]]
    job_keys: list[str]  # in which the job itself differs


class JobSummary(Data):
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
        return self.status in ("ok", "nothing_fits")


class SweepSummary(Data):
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
        return self.status in ("ok", "failed")

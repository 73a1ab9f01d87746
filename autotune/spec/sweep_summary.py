"""How a sweep went: the content of summary.json, which is also what it resumes from."""

from typing import Annotated, Literal

from pydantic import Field

from autotune.spec.data import Candidate, Data
from autotune.spec.limits import MAX_BYTES
from autotune.spec.outcome import FORMAT, SpeedUp

# A summary may have been edited, and these hold it to what can be shown as a date or used as a path.
UnixTime = Annotated[float, Field(ge=0, le=2**37)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FolderName = Annotated[str, Field(pattern=r"^[^./\x00][^/\x00]*$", max_length=250)]
EarlierRun = Annotated[str, Field(pattern=r"^history/[^./\x00][^/\x00]*$", max_length=250)]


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

    name: FolderName
    status: Literal["waiting", "ok", "nothing_fits", "interrupted", "failed"] = "waiting"
    reason: str | None = None
    shortfall: str | None = None  # where nothing fits: the limit, and by how much the closest config is over it
    wants_more_time: bool = False
    seconds: Amount = 0.0
    trials: int = 0  # of the search
    launches: int | None = None  # those and all others, such as the confirming runs
    tokens_per_s: float | None = None
    peak_bytes: Annotated[int, Field(ge=0, le=MAX_BYTES)] | None = None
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
    started_at: UnixTime
    deadline: UnixTime
    ended_at: UnixTime | None = None
    last_run: EarlierRun | None = None  # its folder, within this one
    jobs: list[JobSummary]
    notes: list[str] = []

    @property
    def is_finished(self) -> bool:
        """Whether the run has come to its end, with or without every answer."""
        return self.status in ("ok", "failed")

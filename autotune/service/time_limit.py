"""When a job's time is up, and what happens to a process that does not end by then."""

import math
import time
from dataclasses import dataclass

GRACE_SECONDS = 20.0  # to stop the ranks and to write the answer
_MAX_SHARE_OF_GRACE = 0.1  # of a short time


@dataclass(frozen=True)
class TimeLimit:
    """A job should end by itself at `ends_at`. Halfway through the grace it gets SIGTERM, and at its end a kill."""

    ends_at: float = math.inf  # Unix time, so that it holds across restarts
    grace: float = GRACE_SECONDS
    # A job with no budget stops when its search converges. If it were told of a limit, it would spend all of it.
    is_told: bool = True

    @classmethod
    def gone_by(cls, moment: float) -> "TimeLimit":
        """Makes the limit of a job that must hold no device after `moment`."""
        grace = min(GRACE_SECONDS, _MAX_SHARE_OF_GRACE * max(0, moment - time.time()))
        return cls(moment - grace, grace)

    @property
    def has_passed(self) -> bool:
        """Whether the job's time is up."""
        return time.time() >= self.ends_at

    @property
    def terminate_at(self) -> float:
        """The Unix time at which the process gets SIGTERM."""
        return self.ends_at + self.grace / 2

    @property
    def kill_at(self) -> float:
        """The Unix time at which the process is killed."""
        return self.ends_at + self.grace

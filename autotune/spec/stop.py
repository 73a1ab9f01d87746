"""Why a run ended. Code acts on the cause, and only people read the words."""

import enum
from dataclasses import dataclass
from typing import TypedDict

from autotune.spec.units import counted


class StopCause(str, enum.Enum):
    """One thing that can end a search or a run."""

    CONVERGED = "converged"
    EXHAUSTED = "exhausted"  # no candidate was left
    TRIALS_SPENT = "trials_spent"
    TIME_KEPT_TO_CONFIRM = "time_kept_to_confirm"
    TIME_UP = "time_up"
    ALREADY_ENDED = "already_ended"
    INTERRUPTED = "interrupted"
    KILLED = "killed"  # or it is still going on, which its folder cannot show
    NO_WINNER = "no_winner"  # something trained, but it may not win
    ERROR = "error"
    UNKNOWN = "unknown"  # it was stored by a release that did not record causes


OUT_OF_TIME = frozenset({StopCause.TIME_UP, StopCause.TIME_KEPT_TO_CONFIRM})
# The words for these are whole sentences. Those for the others complete "The search ended because ...".
TOLD_IN_SENTENCES = frozenset({StopCause.KILLED, StopCause.NO_WINNER, StopCause.ERROR})


class StopFields(TypedDict):
    """A stop reason as an outcome stores it."""

    reason: str
    stop_causes: list[StopCause]


@dataclass(frozen=True)
class StopReason:
    """Why a run ended. It has two causes if the search had ended for one, and the other cut short what followed."""

    causes: tuple[StopCause, ...]
    text: str

    @classmethod
    def of(cls, cause: StopCause, text: str) -> "StopReason":
        """Makes a reason with one cause."""
        return cls((cause,), text)

    def and_then(self, later: "StopReason") -> "StopReason":
        """Joins this reason and one that came after it."""
        return StopReason(self.causes + later.causes, f"{self.text}, and then {later.text}")

    def fields(self) -> StopFields:
        """Gives the fields that store this reason in an outcome."""
        return {"reason": self.text, "stop_causes": list(self.causes)}


TIME_UP = StopReason.of(StopCause.TIME_UP, "the time was up")
TIME_KEPT = StopReason.of(StopCause.TIME_KEPT_TO_CONFIRM, "the rest of the time was needed to confirm the best config")
NOTHING_LEFT = StopReason.of(StopCause.EXHAUSTED, "it had tried every distinct config that should fit")
SAMPLER_EXHAUSTED = StopReason.of(StopCause.EXHAUSTED, "the sampler had no more configs to suggest")


def trials_spent(max_trials: int) -> StopReason:
    """Gives the reason of a search that has made as many trials as it may."""
    return StopReason.of(StopCause.TRIALS_SPENT, f"it reached its limit of {counted(max_trials, 'trial')}")


def converged(gain: float) -> StopReason:
    """Gives the reason of a search whose most promising config would bring only this share of speed."""
    text = f"more trials were unlikely to help: no untried config was expected to gain more than {gain:.1%}"
    return StopReason.of(StopCause.CONVERGED, text)

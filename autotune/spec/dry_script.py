"""What the tuner and a script that waits for its dry runs say to each other."""

from pathlib import Path

from autotune.spec.data import Config, Data
from autotune.spec.dry_run import DryRank, DryRequest
from autotune.spec.facts import Hardware
from autotune.spec.workload import Launch, Survey

FIRST_STOP = "start"  # the name of the process that waits before the script has bound a config or built a model


class ScriptStart(Data):
    """Asks for the script to be started, and to wait at the first point where its candidates differ."""

    launch: Launch
    hardware: Hardware
    gpus: int
    fallback_config: Config  # as in a `SurveyRequest`
    folder: str  # for the script's output
    sockets: str  # the folder for those of the processes that wait

    def address(self, stop: str) -> str:
        """Gives the socket of a process that waits."""
        return str(Path(self.sockets, stop))


class ScriptOrder(Data):
    """Asks a process that waits for one fork, which goes on with the script."""

    request: DryRequest
    # The name under which the script may wait again, once it has its model and its data. None asks for a survey.
    later_stop: str | None = None


class ScriptNews(Data):
    """A fork sends its process id, and at its end what it has found."""

    pid: int | None = None
    is_prepared: bool = False  # it has its model and its data
    rank: DryRank | None = None
    survey: Survey | None = None  # as far as it got
    error: str | None = None

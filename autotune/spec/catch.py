"""The files by which the processes of a user's command tell that it has come to its launch.

Every Python process of that command imports this, so it imports only from the standard library.
"""

from dataclasses import dataclass, field
from pathlib import Path

FOLDER_VARIABLE = "AUTOTUNE_CATCH"


@dataclass
class Caught:
    """The process at which a command was stopped, as it was started."""

    words: list[str]  # its interpreter first
    folder: str
    environment: dict[str, str]
    pid: int
    ranks: int | None = None  # where the words do not tell
    has_failed: bool = False  # it was stopped because it ended in an error, and not because it would train
    line: list[str] = field(default_factory=list)  # the first Python program on the way from the command to it


class CatchFiles:
    """Names the files in the folder of one catch."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.caught = self.folder / "caught.json"
        self.scheduler = self.folder / "scheduler"  # holds the name of one that the command tried to start

    def hooked(self, pid: int) -> Path:
        """Gives the file that a Python process makes to show that it will report its training."""
        return self.folder / f"hooked-{pid}"

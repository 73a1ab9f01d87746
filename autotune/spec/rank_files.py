"""The files through which a node and its ranks talk."""

from pathlib import Path


class RankFiles:
    """Names the files in the folder of one trial or survey."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.task = self.folder / "task.json"  # the `Trial` or the `SurveyRequest`

    def phase(self, rank: int) -> Path:
        """Gives the file that a rank rewrites whenever it begins a phase."""
        return self.folder / f"rank{rank}.phase"

    def report(self, rank: int) -> Path:
        """Gives the file in which a rank leaves its `RankReport`."""
        return self.folder / f"rank{rank}.json"

    def log(self, rank: int) -> Path:
        """Gives the file with a rank's output."""
        return self.folder / f"rank{rank}.log"

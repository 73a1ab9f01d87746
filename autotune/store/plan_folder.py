"""A plan on disk. Its files have names of their own, so that it is never taken for something that has run."""

from pathlib import Path

from autotune.spec.atomic import write_json, write_text
from autotune.spec.prediction import PlanAnswer
from autotune.store.stored import make_folder, read_if_stored


class PlanFolder:
    """The files of one plan, which may share a folder with a run."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def create(self) -> None:
        """Makes the folder, so that one which cannot be written is refused before the work."""
        make_folder(self.path)

    @property
    def page(self) -> Path:
        """The path of the plan's report. It has another name where report.html is a run's, or the user's."""
        report = self.path / "report.html"
        is_ours = (self.path / "plan.json").exists() and not (self.path / "plan.html").exists()
        is_taken = (self.path / "job.json").exists() or (report.exists() and not is_ours)
        return self.path / "plan.html" if is_taken else report

    def answer(self) -> PlanAnswer | None:
        """Gives the stored plan, if there is one."""
        return read_if_stored(self.path / "plan.json", PlanAnswer)

    def save_page(self, html: str) -> Path:
        """Stores the report, and gives its path."""
        page = self.page
        write_text(page, html)
        return page

    def save(self, answer: PlanAnswer) -> None:
        """Stores the plan, and its first config beside it."""
        write_json(self.path / "plan.json", answer)
        config = self.path / "planned_ds_config.json"
        if answer.shortlist:
            write_json(config, answer.shortlist[0].ds_config)
        else:
            config.unlink(missing_ok=True)

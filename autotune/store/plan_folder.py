"""A plan on disk. Its files have names of their own, so that it is never taken for something that has run."""

import os
from pathlib import Path

from autotune.spec.atomic import write_json, write_text
from autotune.spec.prediction import PlanAnswer
from autotune.store.damage import make_way, read_if_sound, set_aside
from autotune.store.stored import make_folder

_CONFIG = "planned_ds_config.json"


class StoredPlan(PlanAnswer):
    """A plan as plan.json has it."""

    job_hash: str | None = None  # tells whether a later plan answers the same question; release 0.1.0 stored none

    @property
    def answer(self) -> PlanAnswer:
        """The plan as it was given to the user."""
        return PlanAnswer(**{name: getattr(self, name) for name in PlanAnswer.model_fields})


class PlanFolder:
    """The files of one plan, which may share a folder with a run."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def create(self) -> None:
        """Makes the folder, so that one which cannot be written is refused before the work."""
        make_folder(self.path)

    def has_plan(self) -> bool:
        """Tells whether a plan was saved here, whatever has become of its files since."""
        return any(os.path.lexists(self.path / name) for name in ("plan.json", _CONFIG))

    @property
    def page(self) -> Path:
        """The path of the plan's report. It has another name where report.html is a run's, or the user's."""
        report = self.path / "report.html"
        is_ours = self.has_plan() and not (self.path / "plan.html").exists()
        is_taken = (self.path / "job.json").exists() or (report.exists() and not is_ours)
        return self.path / "plan.html" if is_taken else report

    def stored(self) -> StoredPlan | None:
        """Gives the stored plan, or None if it is missing or damaged."""
        return read_if_sound(self.path / "plan.json", StoredPlan)

    def save_page(self, html: str) -> Path:
        """Stores the report, and gives its path."""
        page = self.page
        make_way(self.path, page.name)
        write_text(page, html)
        return page

    def save(self, answer: PlanAnswer, job_hash: str) -> None:
        """Stores the plan, and its first config beside it. A damaged plan is set aside."""
        if os.path.lexists(self.path / "plan.json") and not self.stored():
            set_aside(self.path / "plan.json", self.path)
        make_way(self.path, _CONFIG)
        write_json(self.path / "plan.json", StoredPlan(**dict(answer), job_hash=job_hash))
        if answer.shortlist:
            write_json(self.path / _CONFIG, answer.shortlist[0].ds_config)
        else:
            (self.path / _CONFIG).unlink(missing_ok=True)

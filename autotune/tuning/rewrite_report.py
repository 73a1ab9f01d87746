"""Writes a folder's report again, from its JSON."""

from pathlib import Path

from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.report.page.run import save_run_reports
from autotune.report.page.sweep import save_sweep_reports
from autotune.store.plan_folder import PlanFolder
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder
from autotune.tuning.stored_run import latest_outcome


def write_report(folder: Path) -> Path:
    """Writes the report of a sweep, a run or a plan, and gives its path. A run comes before a plan in its folder."""
    summary = SweepFolder(folder).summary()
    if summary:
        save_sweep_reports(folder, summary)
        return folder / "report.html"
    has_run = (folder / "trials").exists() or (folder / "result.json").exists()
    plan = None if has_run else PlanFolder(folder).answer()
    if plan:
        return PlanFolder(folder).save_page(render_page(plan_page(plan)))
    save_run_reports(folder, latest_outcome(RunFolder(folder)))
    return folder / "report.html"

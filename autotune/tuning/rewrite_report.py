"""Writes a folder's report again, from its JSON."""

from pathlib import Path

from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.report.page.run import save_run_reports
from autotune.report.page.sweep import save_sweep_reports
from autotune.spec.errors import BadInput
from autotune.store.damage import make_way
from autotune.store.plan_folder import PlanFolder
from autotune.store.run_folder import REPORTS, RunFolder
from autotune.store.sweep_folder import SweepFolder
from autotune.tuning.stored_run import latest_outcome


def write_report(folder: Path) -> Path:
    """Writes the report of a sweep, a run or a plan, and gives its path. A run comes before a plan in its folder."""
    summary = SweepFolder(folder).summary()
    if summary:
        save_sweep_reports(folder, summary)
        return folder / "report.html"
    if SweepFolder(folder).owns("logs"):
        raise BadInput(f"{folder / 'summary.json'}: is missing. Restore it, or start the sweep again.")
    has_run = (folder / "trials").exists() or (folder / "result.json").exists()
    if not has_run and PlanFolder(folder).has_plan():
        return _write_plans_report(PlanFolder(folder))
    outcome = latest_outcome(RunFolder(folder))
    make_way(folder, *REPORTS)
    save_run_reports(folder, outcome)
    return folder / "report.html"


def _write_plans_report(folder: PlanFolder) -> Path:
    plan = folder.stored()
    if not plan:
        raise BadInput(
            f"{folder.path / 'plan.json'}: is missing or damaged. Make it again with the same `autotune plan` command."
        )
    return folder.save_page(render_page(plan_page(plan)))

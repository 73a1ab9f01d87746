"""Writes a folder's report again, from its JSON."""

from pathlib import Path

from autotune.api.latest import latest_outcome
from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.store.plan_folder import PlanFolder
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder


def write_report(folder: Path) -> Path:
    from autotune.report.page.run import save_run_reports
    from autotune.report.page.sweep import save_sweep_reports

    if summary := SweepFolder(folder).summary():
        save_sweep_reports(folder, summary)
    elif (
        not (folder / "trials").exists()
        and not (folder / "result.json").exists()
        and (answer := PlanFolder(folder).answer())
    ):
        return PlanFolder(folder).save_page(render_page(plan_page(answer)))
    else:
        save_run_reports(folder, latest_outcome(RunFolder(folder)))
    return folder / "report.html"

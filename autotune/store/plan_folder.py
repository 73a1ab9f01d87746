"""A plan on disk. Its config has a name of its own, so that it is never taken for one that has run."""

from pathlib import Path

from autotune.spec.errors import BadInput
from autotune.spec.prediction import PlanAnswer
from autotune.store.atomic import write_json


def check_plan_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"out: cannot write to {folder} ({error.strerror}). Give another --out.") from None


def save_plan(folder: Path, answer: PlanAnswer) -> None:
    write_json(folder / "plan.json", answer)
    config = folder / "planned_ds_config.json"
    if answer.shortlist:
        write_json(config, answer.shortlist[0].ds_config)
    else:
        config.unlink(missing_ok=True)

"""Stores what a release writes and answers under tests/released/, so that every later release is tested against it.

    python scripts/freeze_release.py CHECKOUT [PART ...]

CHECKOUT is an untouched copy of the release, and all fixtures are made with its code. The parts are:

    project   Job files, and the folders that real runs of them leave on CPU ranks. This takes some minutes.
    answers   What the release says about those folders, and its public surface.
    replay    The trials that the search makes on the recorded tables.

The first two go to tests/released/VERSION/, are the default, and never change once that version is out.
Make `replay` again only where the search was changed on purpose.
"""

import contextlib
import importlib.metadata
import json
import os
import pickle
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import tomllib
import yaml

ROOT = Path(__file__).resolve().parents[1]
RELEASED = ROOT / "tests/released"
REPLAYED_TABLES = ("gpt2", "llama", "t5")
REPLAYED_SEEDS_AND_BUDGETS = ((0, None), (1, None), (2, 6), (3, 12))

MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 512,
}
JOB = {"model": MODEL, "seq_len": 32, "global_batch": 8, "gpus": 2, "precision": "fp32"}
LIMITS = {"memory": "1GiB", "host_memory": "16GiB"}  # Without them, a run would store what this machine has free.
ONE_TRIAL = JOB | LIMITS | {"gpus": 1, "global_batch": 1, "trials": 1, "space": {"knobs": {}}}
FEW_KNOBS = {"knobs": {"zero_stage": [1, 3], "micro_batch": [1, 4], "checkpointing": [False, True]}}
SCRIPT_FILES = ("with_trainer.py", "toy.py", "ds_config.json")
SCRIPT = (
    "python with_trainer.py --deepspeed ds_config.json --output_dir model "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 2"
)
SWEEP = {"time": "1h", "defaults": ONE_TRIAL, "jobs": [{"name": "short"}, {"name": "long", "seq_len": 64}]}
FILES = {
    "job.yaml": JOB,
    "finished.yaml": JOB | LIMITS | {"space": FEW_KNOBS, "trials": 4, "out": "runs/finished"},
    "killed.yaml": JOB
    | LIMITS
    | {"global_batch": 2, "space": {"knobs": {"zero_stage": [1, 3]}}, "trials": 2, "out": "runs/killed"},
    "script.yaml": LIMITS
    | {"command": SCRIPT, "gpus": 2, "space": {"knobs": {"zero_stage": [1]}}, "trials": 2, "out": "runs/script"},
    "plan.yaml": JOB | {"gpu": "A100-80GB", "space": {"knobs": {"zero_stage": [1, 3]}}},
    "sweep.yaml": SWEEP | {"out": "runs/sweep"},
    "space.yaml": FEW_KNOBS,
}
COMMANDS_WITHOUT_OUT = (
    "run",
    "run job.yaml",
    "run job.yaml --space quick",
    "run job.yaml --space zero3",
    "run job.yaml --space low_memory",
    "run job.yaml --space space.yaml",
    "run job.yaml --base ds_config.json",
    "run job.yaml --set zero_stage=2 --set checkpointing=true --baseline attention=eager",
    "run job.yaml --lora-rank 8 --lora-targets q_proj,v_proj",
    "run job.yaml --memory 1GiB --host-memory 8GiB --seed 7 --optimizers lion --generate 16",
    "run --model tiny-llama",
    f"run --gpus 2 -- {SCRIPT}",
)


def freeze_project(checkout: Path, target: Path) -> None:
    """Runs the release in a scratch folder, and stores what it leaves there."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, content in FILES.items():
            Path(name).write_text(yaml.safe_dump(content, sort_keys=False))
        for name in SCRIPT_FILES:
            shutil.copy(checkout / "trials/scripts" / name, name)
        Path("tiny-llama").mkdir()
        write_json(Path("tiny-llama/config.json"), MODEL)

        run("run", "finished.yaml")
        speed_up = json.loads(Path("runs/finished/result.json").read_text())["speed_up"]
        if not speed_up or speed_up["low"] <= 1:
            sys.exit("The finished run has no clear speed-up. Try again on a quieter machine.")
        run_and_kill(["run", "killed.yaml"], when=Path("runs/killed/trials/0001/trial.json").exists)
        run("run", "script.yaml")
        run("plan", "plan.yaml")
        # The sweep ends once, which gives it a history. Its second run is killed in the last job.
        run("sweep", "sweep.yaml")
        run_and_kill(["sweep", "sweep.yaml"], when=second_sweep_is_in_its_last_job)
        fill_service(Path("runs/service").absolute())
        store_project(checkout, target / "project")


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "autotune", *arguments], check=True)


def run_and_kill(arguments: list[str], when: Callable[[], bool]) -> None:
    from released_support import wait_until

    with subprocess.Popen([sys.executable, "-m", "autotune", *arguments]) as process:
        try:
            wait_until(when)
        finally:
            process.kill()


def second_sweep_is_in_its_last_job() -> bool:
    has_begun_again = any(Path("runs/sweep").glob("history/*/long"))
    return has_begun_again and Path("runs/sweep/long/trials/0000/record.json").exists()


def fill_service(folder: Path) -> None:
    """Leaves a finished job, a schedule and a queued job, with the database as SQL."""
    from released_support import NO_TIME, serving, wait_until

    with serving(folder) as (process, client):
        finished = client.post("/jobs", json=ONE_TRIAL).raise_for_status().json()
        wait_until(lambda: client.get(f"/jobs/{finished['id']}").json()["ended_at"])
        # It is due for a minute every four years, and so not while a test has the service open.
        schedule = SWEEP | {"name": "leap-day", "cron": "0 3 29 2 *", "timezone": "UTC", "time": "1m"}
        client.post("/schedules", json=schedule).raise_for_status()
        # With no time, it ends without starting Ray when a test's service takes it from the queue.
        client.post("/jobs", json=ONE_TRIAL | {"seq_len": 48, "time": NO_TIME}).raise_for_status()
        process.kill()
    with contextlib.closing(sqlite3.connect(folder / "service.db")) as database:
        statuses = [status for (status,) in database.execute("SELECT status FROM tasks ORDER BY position")]
        if statuses != ["ok", "queued"]:
            sys.exit(f"The service's jobs are {statuses}, and should be ok and queued. Try again.")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        statements = [*database.iterdump(), f"PRAGMA user_version = {version};"]
    (folder / "service.sql").write_text("\n".join(statements) + "\n")


def store_project(checkout: Path, target: Path) -> None:
    """Copies the working directory without logs, pages and weights, and without this machine's names."""
    from released_support import STORED_PROJECT

    stand_ins = {
        str(Path.cwd()): STORED_PROJECT,
        sys.prefix: "/home/user/venv",
        str(checkout): "/home/user/deepspeed-autotune",
    }
    bulk = shutil.ignore_patterns("*.html", "*.log", ".*", "__pycache__", "service.db", "model")
    shutil.copytree(".", target, ignore=bulk)
    for path in target.glob("runs/**/*"):
        if not path.is_file():
            continue
        text = path.read_text()
        for name, stand_in in stand_ins.items():
            text = text.replace(name, stand_in)
        text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node", text)
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), separators=(",", ":")) + "\n"
        path.write_text(text)


def freeze_answers(target: Path) -> None:
    """Stores what the release says about a copy of the stored project, as the tests will ask it."""
    import released_support as support

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(support.copy_project(target.name, Path(scratch))):
        write_json(target / "surface.json", describe_surface())
        write_json(target / "exports.json", describe_exports())
        write_json(target / "service.json", describe_service())
        folders = {command: support.default_folder(command.split()) for command in COMMANDS_WITHOUT_OUT}
        write_json(target / "default_folders.json", folders)
        write_json(target / "answers.json", describe_answers())
    (target / "public_names.pickle").write_bytes(pickle_public_names())


def describe_surface() -> dict:
    import released_support as support

    estimate = json.loads(support.command_line("estimate", "plan.yaml", "--json")[1])
    return {
        "python": support.describe_python_api(),
        "commands": support.describe_commands(),
        "estimate_fields": list(estimate),
        "rank_fields": list(support.repeat_trial(Path("runs/sweep/short/trials/0000/trial.json"))),
    }


def describe_exports() -> dict:
    import released_support as support

    import autotune

    exports = {}
    for folder in ("runs/finished", "runs/script"):
        result = autotune.load(folder)
        exports[folder] = {name: support.describe_export(result.export(name).folder) for name in support.FRAMEWORKS}
    return exports


def describe_service() -> dict:
    import released_support as support

    with support.serving(Path("runs/service").absolute()) as (_, client):
        openapi = client.get("/openapi.json").json()
        queued, finished = client.get("/jobs").json()
        return {
            "routes": support.describe_routes(openapi),
            "job_schema": support.job_schema_in(openapi),
            "finished_job": finished,
            "queued_job": {key: queued[key] for key in ("id", "kind", "name", "created_at")},
            "schedules": [
                {key: schedule[key] for key in ("id", "name", "cron", "timezone")}
                for schedule in client.get("/schedules").json()
            ],
        }


def describe_answers() -> dict:
    """Gives each run's answer as it is stored, as its job rebuilds it, and as `load` does without a result.json."""
    import released_support as support

    import autotune

    folders = sorted(str(path.parents[2]) for path in Path("runs").glob("**/trials/0000/record.json"))
    answers = {"loaded": {}, "rebuilt": {}, "loaded_without_result": {}}
    for folder in folders:
        answers["loaded"][folder] = support.describe_answer(autotune.load(folder))
        Path(folder, "result.json").unlink(missing_ok=True)
        answers["loaded_without_result"][folder] = support.describe_answer(autotune.load(folder))
    for job_file in ("finished.yaml", "killed.yaml", "script.yaml"):
        answers["rebuilt"][job_file] = support.describe_answer(support.rebuild_from_records(job_file))
    return answers


def pickle_public_names() -> bytes:
    """Pickles the names that a user's factory may use, as it would: each by the module that defines it."""
    import autotune

    names = ("BadInput", "NothingFits", "Result", "RunFailed", "load")
    return pickle.dumps({name: getattr(autotune, name) for name in names}, protocol=0)


def write_json(path: Path, content: dict) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def freeze_replay() -> None:
    """Records the trials that the search makes on each recorded table."""
    from table import Replay, Table

    searches = []
    for name in REPLAYED_TABLES:
        table = Table(name)
        for seed, budget in REPLAYED_SEEDS_AND_BUDGETS:
            _, records, _ = Replay(table, seed).search(trials=budget, seed=seed)
            searches.append({"table": name, "seed": seed, "budget": budget} | describe_trials(records))
    versions = {name: importlib.metadata.version(name) for name in ("optuna", "numpy")}
    write_json(RELEASED / "replay.json", {"versions": versions, "searches": searches})


def describe_trials(records: list) -> dict:
    """Gives a line for each trial. A knob that is the same in all of them is stored once."""
    constant, varying = {}, []
    for name, value in records[0].knobs.items():
        if all(name in record.knobs and record.knobs[name] == value for record in records):
            constant[name] = value
    for record in records:
        varying += [name for name in record.knobs if name not in constant and name not in varying]
    lines = []
    for record in records:
        values = [str(record.knobs.get(name, "-")) for name in varying]
        lines.append(" ".join([record.purpose, record.status, "launched" if record.launched else "skipped", *values]))
    return {"constant_knobs": constant, "varying_knobs": varying, "trials": lines}


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {"project", "answers", "replay"}:
        sys.exit(__doc__)
    checkout = Path(sys.argv[1]).resolve()
    parts = sys.argv[2:] or ["project", "answers"]
    target = RELEASED / tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    if "project" in parts and target.exists():
        sys.exit(f"{target} is there already, and a frozen release does not change.")

    # The functions above import the product only when they run, so that they get the release's code.
    sys.path[:0] = [str(checkout), str(checkout / "benchmarks"), str(ROOT / "tests")]
    os.environ |= {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    if "project" in parts:
        freeze_project(checkout, target)
    if "answers" in parts:
        freeze_answers(target)
    if "replay" in parts:
        freeze_replay()


if __name__ == "__main__":
    main()

"""Where a job trains: the environment of its workers, and the launch that its command comes to."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.command.words import read_command
from autotune.inputs.interpreter import interpreter_at, interpreter_of
from autotune.inputs.job import Job
from autotune.launch.environment import Environment, describe_environment
from autotune.spec.errors import BadInput
from autotune.spec.setup import Setup
from autotune.spec.workload import WRAPPER, Command
from autotune.tuning import catching

Say = Callable[[str], None]
Check = Callable[[], None]  # is called while waiting, and raises if the command must stop


@dataclass(frozen=True)
class TrainingPlace:
    """What must be known before any worker can start."""

    python: str | None  # None for the tuner's own
    command: Command | None = None

    def with_secrets(self, stored: Setup) -> Setup:
        """Gives a stored setup with the secrets that its command sets."""
        if not self.command or not stored.script:
            return stored
        launch = stored.script.launch.model_copy(update={"secrets": self.command.secrets})
        return stored.model_copy(update={"script": stored.script.model_copy(update={"launch": launch})})


def named_python(job: Job, check: Check = lambda: None) -> str | None:
    """Gives the workers' interpreter for a job without a command: the one that it names, or None for the tuner's."""
    if job.python:
        return _checked(job, interpreter_at(job.python), "python", check).for_workers
    return _checked(job, sys.executable, "python", check).for_workers


def find_place(job: Job, log: Path, say: Say, check: Check) -> TrainingPlace:
    """Finds the place for a new run. This starts a command such as `bash finetune.sh`, whose output goes to `log`."""
    if not job.command:
        return TrainingPlace(named_python(job, check))
    if job.python:
        python = named_python(job, check)  # first, so that a wrong one is refused before the command starts
        return TrainingPlace(python, _command(job, log, say, check))
    command = _command(job, log, say, check)
    return TrainingPlace(_python_of(command, job, say, check), command)


def stored_place(job: Job, stored: Setup, log: Path, say: Say, check: Check) -> TrainingPlace:
    """Gives the place of a run that resumes. Its command starts again only for secrets, which are never stored."""
    if stored.python:
        _checked(job, interpreter_at(stored.python), "python", check)
    needs_secrets = stored.script and stored.script.launch.secret_names
    return TrainingPlace(stored.python, _command(job, log, say, check) if needs_secrets else None)


def _command(job: Job, log: Path, say: Say, check: Check) -> Command:
    words = job.command or []
    command = read_command(words)
    if command.launcher != WRAPPER:
        return command
    say(catching.WARNING)
    return catching.catch_command(words, interpreter_at(job.python) if job.python else None, log, check)


def _python_of(command: Command, job: Job, say: Say, check: Check) -> str | None:
    """A program that is given by its path, or was caught, leaves no doubt. A bare `python` may be the system's."""
    is_script = command.program.endswith(".py")
    has_path = "/" in command.program and not is_script
    python = interpreter_of("python" if is_script else command.program, command.environment.get("PATH"))
    if has_path and not python:
        raise BadInput(
            f"command: {command.program} is not there, or is not run by Python. Correct it, or give --python."
        )
    if python and (has_path or "deepspeed" in describe_environment(python, "command", check).versions):
        return _checked(job, python, "command", check).for_workers
    if python:
        say(f"{python} has no DeepSpeed, so the trials run in the tuner's environment. Give --python for another.")
    return named_python(job, check)


def _checked(job: Job, python: str, key: str, check: Check) -> Environment:
    environment = describe_environment(python, key, check)
    environment.check(key)
    if job.model and not job.has_factory and "transformers" not in environment.versions:
        raise BadInput(f"{key}: {python} has no transformers, which --model needs. Install it there.")
    if job.has_factory and not environment.has_the_tuners_python:
        raise BadInput(
            f"{key}: {python} is Python {environment.versions['python']}, and functions can be sent only to the "
            "version that made them. Call autotune.tune from that environment."
        )
    return environment

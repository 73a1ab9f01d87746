"""Chooses the environment in which workers run, and refuses one that is too old."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.spec.errors import BadInput
from autotune.spec.versions import OLDEST, version_numbers
from autotune.worker import processes

_NEEDED = ("torch", "deepspeed")  # a plain DeepSpeed script does without the others
_MAX_SECONDS = 120  # it imports no library, but a network file system can be very slow
_CHECK_SECONDS = 0.02
_SECONDS_TO_DIE = 1
# Any Python can run this, so that an old one gets as far as telling its version.
_DESCRIBE = """
import sys
sys.path = [path for path in sys.path if path]
import json, platform
versions = {"python": platform.python_version()}
if sys.version_info >= (3, 8):
    import importlib.metadata, importlib.util
    for name in filter(importlib.util.find_spec, sys.argv[1:]):
        versions[name] = next((found.version for found in importlib.metadata.distributions(name=name)), "")
print("\\n" + json.dumps([sys.executable, sys.prefix, versions]))
"""


@dataclass(frozen=True)
class Environment:
    """A Python environment, with the versions of the training libraries that it has."""

    python: str
    prefix: str
    versions: dict[str, str]  # empty for a library that runs from its source, uninstalled

    @property
    def is_the_tuners(self) -> bool:
        """Whether the tuner itself runs in it."""
        return self.prefix == sys.prefix

    @property
    def has_the_tuners_python(self) -> bool:
        """Whether it has the same minor version of Python, and so runs the same bytecode."""
        return version_numbers(self.versions["python"])[:2] == sys.version_info[:2]

    @property
    def for_workers(self) -> str | None:
        """The interpreter to start workers with. None stands for the tuner's, which is elsewhere on each node."""
        return None if self.is_the_tuners else self.python

    def check(self, key: str) -> None:
        """Raises `BadInput` about the job's `key` unless trials can run here."""
        for name, version in self.versions.items():
            if version and version_numbers(version) < version_numbers(OLDEST[name]):
                raise BadInput(
                    f"{key}: {self.python} has {name} {version}, and the oldest that can be tuned is {OLDEST[name]}. "
                    "Upgrade it, or give another environment with --python."
                )
        for name in _NEEDED:
            if name not in self.versions:
                raise BadInput(
                    f"{key}: {self.python} has no {name}. Install it there, "
                    "or give the environment that you train in with --python."
                )


def describe_environment(python: str, key: str, check: Callable[[], None] = lambda: None) -> Environment:
    """Asks an interpreter what it has. An error names the job's `key`. `check` is called meanwhile, and may raise."""
    libraries = [name for name in OLDEST if name != "python"]
    try:
        answer = _output_of([python, "-c", _DESCRIBE, *libraries], check)
        return Environment(*json.loads(answer.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        raise BadInput(
            f"{key}: {python} gave no answer in {_MAX_SECONDS} s. Check that it starts, or give another with --python."
        ) from None
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise BadInput(
            f"{key}: {python} does not run as a Python interpreter. Give what `which python` prints where you train."
        ) from None


def _output_of(command: list[str], check: Callable[[], None]) -> bytes:
    give_up_at = time.monotonic() + _MAX_SECONDS
    # The output goes to a file, because a pipe stays open for as long as any child of the command lives.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL)
        try:
            while process.poll() is None:
                check()
                if time.monotonic() > give_up_at:
                    raise subprocess.TimeoutExpired(command, _MAX_SECONDS)
                time.sleep(_CHECK_SECONDS)
        finally:
            if process.returncode is None:
                processes.kill_tree(process.pid)
                # One that is stuck on a network file system dies only when that answers.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_DIE)
        if process.returncode:
            check()  # Ctrl-C reaches the command too, and then it is not to blame
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return output.read()

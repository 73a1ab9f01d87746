"""The code of release 0.1.0, from the repository's history, to measure today's against."""

import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "53d5b44"


def check_out(folder):
    """Writes the release's files into `folder`."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[1], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def make_importable(folder):
    """Lets the release be imported as `first_release`, beside today's package."""
    check_out(folder)
    package = Path(folder, "autotune").rename(Path(folder, "first_release"))
    for path in package.rglob("*.py"):
        path.write_text(re.sub(r"\b(from|import) autotune\b", r"\1 first_release", path.read_text()))
    sys.path.append(str(folder))

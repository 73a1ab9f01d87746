"""Checks that installing this package beside each training framework changes none of the framework's packages.

It needs uv and a package index, and installs nothing. It exits with 1 if a package would change.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
PYTHON = "3.12"  # the oldest that all of them support
# Each has the DeepSpeed that it requires or advises.
FRAMEWORKS = {
    "LLaMA-Factory": ["llamafactory==0.9.5", "deepspeed<=0.18.4"],
    "Axolotl": ["axolotl[deepspeed,ray]==0.21.0"],
    "ms-swift": ["ms-swift==4.6.0", "deepspeed==0.18.9"],
    "OpenRLHF": ["openrlhf==0.11.2"],
    "TRL": ["trl[deepspeed,peft]==1.20.0"],
}


def resolve(source: Path, pins: Path) -> dict[str, str]:
    """Gives the version of each package that `source` needs. Like pip, it keeps those in `pins` where it can."""
    options = ["--quiet", "--no-header", "--no-annotate", "--python-version", PYTHON, "--output-file", pins]
    subprocess.run(["uv", "pip", "compile", source, *options], check=True)
    return dict(line.split("==") for line in pins.read_text().splitlines())


def changes_beside(name: str, folder: Path) -> list[str]:
    """Prints what installing this package beside a framework would do, and gives the packages that would change."""
    requirements, pins = folder / f"{name}.in", folder / f"{name}.txt"
    requirements.write_text("\n".join(FRAMEWORKS[name]))
    before = resolve(requirements, pins)
    after = resolve(PYPROJECT, pins)
    changed = [package for package in after if package in before and before[package] != after[package]]
    print(f"{name}: {len(before)} packages, {len(after.keys() - before.keys())} added, {len(changed)} changed")
    for package in changed:
        print(f"  {package}: {before[package]} -> {after[package]}")
    return changed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        changes = [changes_beside(name, Path(scratch)) for name in FRAMEWORKS]
    sys.exit(1 if any(changes) else 0)

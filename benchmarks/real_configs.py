"""Reads every config in a folder as `--base` does, DeepSpeed's own check included. Prints a line for each.

python benchmarks/real_configs.py FOLDER [--warnings]
"""

import argparse
from pathlib import Path

from autotune.inputs.base.base_config import filled, stated_precision
from autotune.inputs.base.base_file import BaseFile, read_base
from autotune.spec.data import get_key
from autotune.spec.errors import BadInput
from autotune.training.probes.base_check import check_base

HIDDEN_SIZE = 4096
NOT_CONFIGS = (".tsv", ".csv", ".md", ".txt")


def read(path: Path) -> BaseFile:
    base = read_base(str(path))
    try:
        check_base(filled(base.config, HIDDEN_SIZE, "fp32")[0])
    except BadInput as error:
        raise base.blamed(error) from None
    return base


def describe(base: BaseFile) -> str:
    zero = base.config.get("zero_optimization", {})
    offloads = "/".join(get_key(zero, f"offload_{name}.device", "none") for name in ("optimizer", "param"))
    precision = stated_precision(base.config) or "any precision"
    return f"stage {zero.get('stage', 0)}, {precision}, offload {offloads}, warnings {len(base.warnings)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--warnings", action="store_true", help="print each file's warnings under it")
    arguments = parser.parse_args()
    paths = [path for path in sorted(arguments.folder.iterdir()) if path.is_file() and path.suffix not in NOT_CONFIGS]
    refused = 0
    for path in paths:
        try:
            base = read(path)
            lines = [f"read     {path}: {describe(base)}"]
            lines += [f"           {warning}" for warning in base.warnings if arguments.warnings]
        except BadInput as error:
            lines, refused = [f"refused  {error}"], refused + 1
        print("\n".join(lines).replace(f"{arguments.folder}/", ""))
    print(f"{len(paths) - refused} read, {refused} refused")


if __name__ == "__main__":
    main()

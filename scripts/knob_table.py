"""Rewrites the table in docs/knobs.md from the knobs themselves."""

import re
from pathlib import Path

from autotune.knobs.registry import KNOBS

PAGE = Path(__file__).parents[1] / "docs/knobs.md"


def table():
    rows = ["| knob | meaning | config key | stages |", "|---|---|---|---|"]
    for knob in KNOBS.values():
        key = f"`{knob.key.removeprefix('zero_optimization.')}`" if knob.key else "outside the config"
        meaning = knob.meaning
        if knob.is_inert:
            meaning += " Inert in this DeepSpeed: accepted, reported, not drawn."
        rows.append(f"| `{knob.name}` | {meaning} | {key} | {', '.join(map(str, knob.stages))} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)^\| knob \| meaning.*\n(\|.*\n)*", table(), PAGE.read_text()))

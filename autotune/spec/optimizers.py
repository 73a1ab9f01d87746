"""The optimizer algorithms that `--optimizers` may add."""

from autotune.spec.errors import BadInput, suggest

ALGORITHMS = ("adafactor", "adam_mini", "adamw_8bit", "lion", "muon")


def parse_optimizers(names: list[str]) -> list[str]:
    for name in names:
        if name not in ALGORITHMS:
            raise BadInput(f"'{name}' is not an optimizer that can be added. {suggest(name, ALGORITHMS)}")
    return list(dict.fromkeys(names))

"""The versions of Python and of the training libraries that workers run on."""

import re

# benchmarks/stacks.py proves these.
OLDEST = {"python": "3.10", "torch": "2.6", "deepspeed": "0.16", "transformers": "4.51", "accelerate": "1.3"}
NEWEST_TESTED_DEEPSPEED = "0.20"


def version_numbers(version: str) -> tuple[int, ...]:
    """Gives the numbers in a version, by which two can be compared."""
    return tuple(int(number) for number in re.findall(r"\d+", version))

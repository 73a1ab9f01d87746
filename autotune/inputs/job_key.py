"""How a key of a job is shown to users. The commands' options, their help and the JSON Schema are made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

RUN = ("run",)
SEARCHES = ("run", "plan")
DRY_RUNS = ("estimate", "plan")
JOB_COMMANDS = ("run", "estimate", "plan")


@dataclass(frozen=True, eq=False)
class Key:
    """What one field of `Job` means, and how the command line takes it."""

    description: str
    metavar: str | None = None  # what the help shows for the option's value; an option without one is a switch
    commands: tuple[str, ...] = JOB_COMMANDS  # those that have it as an option
    is_repeatable: bool = False
    meaning_in: Mapping[str, str] = field(default_factory=dict)  # by command, where it is not the description
    in_a_file: str = ""  # a sentence on what only a job file can give

    def help(self, command: str) -> str:
        """Gives the option's line in a command's `--help`."""
        meaning = self.meaning_in.get(command, self.description)
        return f"{meaning} Repeatable." if self.is_repeatable else meaning

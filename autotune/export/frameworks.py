"""The frameworks that an answer can be exported for."""

from pathlib import Path

from autotune.export import (
    for_accelerate,
    for_axolotl,
    for_command,
    for_deepspeed,
    for_lightning,
    for_llama_factory,
    for_trainer,
)
from autotune.export.bundle import not_applied
from autotune.export.folder import write_files
from autotune.export.winner import Winner
from autotune.knobs.registry import describe
from autotune.knobs.task_steps import task_steps
from autotune.report.summary import Section, without_empty
from autotune.spec.data import Data
from autotune.spec.errors import BadInput, suggest
from autotune.spec.notes import NoteKind
from autotune.spec.optimizers import algorithm_info

FRAMEWORKS = {
    "deepspeed": for_deepspeed.bundle,
    "trainer": for_trainer.bundle,
    "accelerate": for_accelerate.bundle,
    "lightning": for_lightning.bundle,
    "llama-factory": for_llama_factory.bundle,
    "axolotl": for_axolotl.bundle,
}
COMMAND = "command"  # stands for whichever framework the user's own command has
_BUNDLES = FRAMEWORKS | {COMMAND: for_command.bundle}
_INSTRUCTIONS_FILE = "HOW_TO_USE.txt"


class Export(Data):
    """An export says what was written, and how to use it."""

    framework: str
    folder: Path
    files: list[Path]
    steps: list[str]
    command: str
    cautions: list[str]

    @property
    def headline(self) -> str:
        """The first line of the instructions."""
        return f"Exported for {self.framework} to {self.folder}"

    def sections(self) -> list[Section]:
        """Gives the rest of the instructions."""
        start = "Your command, changed" if self.framework == COMMAND else "Start it, with your own file's name"
        sections = [
            Section("Mind this", self.cautions),
            Section("How to use it", self.steps),
            Section(start, [self.command]),
            Section("Files", [path.name for path in self.files]),
        ]
        return without_empty(sections)

    def __str__(self) -> str:
        blocks = ["\n  ".join([section.title, *section.lines]) for section in self.sections()]
        return "\n\n".join([self.headline, *blocks]) + "\n"


def parse_framework(given: object) -> str:
    """Reads a framework's name as a user wrote it, or raises `BadInput`."""
    name = str(given).strip().lower().replace("_", "-")
    if name not in _BUNDLES:
        raise BadInput(f"for: '{given}' is not a framework. {suggest(name, _BUNDLES)}")
    return name


def export(framework: str, winner: Winner, folder: Path) -> Export:
    """Writes the winner into `folder` as the framework's settings."""
    bundle = _BUNDLES[framework](winner, folder)
    exported = Export(
        framework=framework,
        folder=folder,
        files=[folder / name for name in (*bundle.files, _INSTRUCTIONS_FILE)],
        steps=bundle.steps,
        command=bundle.command,
        cautions=_cautions(winner, framework) + bundle.cautions,
    )
    write_files(folder, bundle.files | {_INSTRUCTIONS_FILE: str(exported)})
    return exported


def _cautions(winner: Winner, framework: str) -> list[str]:
    """Gives the cautions that hold for every framework."""
    cautions = [note.text for note in winner.notes if note.kind is NoteKind.OTHER_ALGORITHM]
    if framework != COMMAND:  # whose steps name them
        cautions += [not_applied(winner, knob) for knob in winner.knobs_left_to_the_user]
        cautions += _about_own_code(winner)
        cautions += [f"It was tuned with {step}." for step in task_steps(winner.setup)]
    if not winner.best.confirmed:
        cautions.append("This config was not confirmed with all of its gradient accumulation steps.")
    package = algorithm_info(winner.client_optimizer).package if winner.client_optimizer else None
    if package:
        version = winner.best.versions.get(package)
        in_trials = f", which was {version} in the trials" if version else ""
        cautions.append(f"The optimizer needs the {package} package{in_trials}.")
    if winner.nodes > 1:
        cautions.append(
            f"Run the command on each of the {winner.nodes} nodes, with its rank and the first one's address."
        )
    return cautions


def _about_own_code(winner: Winner) -> list[str]:
    """A second sequence parallelism beside a script's own would split each slice again, so no export adds ours."""
    names = winner.setup.script.survey.in_own_code if winner.setup.script else []
    own = {name: winner.best.knobs[name] for name in names if name in winner.best.knobs}
    return [f"Your script has code of its own for {describe(own)}. Keep that: this export has none."] if own else []

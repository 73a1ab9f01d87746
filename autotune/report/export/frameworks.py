"""The frameworks that an answer can be exported for."""

from pathlib import Path

from autotune.report.export import (
    for_accelerate,
    for_axolotl,
    for_deepspeed,
    for_lightning,
    for_llama_factory,
    for_trainer,
)
from autotune.report.export.folder import write_files
from autotune.report.export.winner import Winner
from autotune.report.summary import Section
from autotune.spec.data import Data
from autotune.spec.errors import BadInput, suggest
from autotune.spec.optimizers import OTHER_ALGORITHM, algorithm_info

FRAMEWORKS = {
    "deepspeed": for_deepspeed.bundle,
    "trainer": for_trainer.bundle,
    "accelerate": for_accelerate.bundle,
    "lightning": for_lightning.bundle,
    "llama-factory": for_llama_factory.bundle,
    "axolotl": for_axolotl.bundle,
}
_INSTRUCTIONS_FILE = "HOW_TO_USE.txt"


class Export(Data):
    """What was written, and how to use it."""

    framework: str
    folder: Path
    files: list[Path]
    steps: list[str]
    command: str
    cautions: list[str]

    @property
    def headline(self) -> str:
        return f"Exported for {self.framework} to {self.folder}"

    def sections(self) -> list[Section]:
        sections = [
            Section("Mind this", self.cautions),
            Section("How to use it", self.steps),
            Section("Start it, with your own file's name", [self.command]),
            Section("Files", [path.name for path in self.files]),
        ]
        return [section for section in sections if section.lines]

    def __str__(self) -> str:
        blocks = ["\n  ".join([section.title, *section.lines]) for section in self.sections()]
        return "\n\n".join([self.headline, *blocks]) + "\n"


def parse_framework(given: object) -> str:
    name = str(given).strip().lower().replace("_", "-")
    if name not in FRAMEWORKS:
        raise BadInput(f"for: '{given}' is not a framework. {suggest(name, FRAMEWORKS)}")
    return name


def export(framework: str, winner: Winner, folder: Path) -> Export:
    bundle = FRAMEWORKS[framework](winner, folder)
    exported = Export(
        framework=framework,
        folder=folder,
        files=[folder / name for name in (*bundle.files, _INSTRUCTIONS_FILE)],
        steps=bundle.steps,
        command=bundle.command,
        cautions=_cautions(winner) + bundle.cautions,
    )
    write_files(folder, bundle.files | {_INSTRUCTIONS_FILE: str(exported)})
    return exported


def _cautions(winner: Winner) -> list[str]:
    """Those that hold for every framework."""
    said = [note for note in winner.notes if note.startswith(OTHER_ALGORITHM)]
    if not winner.best.confirmed:
        said.append("The run ended before this config was confirmed at its real accumulation count.")
    if winner.client_optimizer and (package := algorithm_info(winner.client_optimizer).package):
        version = winner.best.versions.get(package)
        said.append(
            f"The optimizer needs the {package} package{f', which was {version} in the trials' if version else ''}."
        )
    if winner.nodes > 1:
        said.append(f"Run the command on each of the {winner.nodes} nodes, with its rank and the first one's address.")
    return said

"""A finished job's answer, in the words of its report."""

import functools
from pathlib import Path

from autotune.report import summary
from autotune.spec.data import Data
from autotune.spec.errors import BadInput
from autotune.store.run_folder import RunFolder

_ON_THE_PAGE = (summary.Place.FIRST, summary.Place.NEXT_STEPS, summary.Place.TOP)


class AnswerSection(Data):
    """A few lines of an answer under a title."""

    title: str
    lines: list[str]


class Answer(Data):
    """The answer of a run or of an estimate."""

    headline: str
    sections: list[AnswerSection]
    tokens_per_s: float | None = None  # of a run's winner
    confirmed: bool = False


def shown_sections(sections: list[summary.Section]) -> list[AnswerSection]:
    """Gives sections as the API sends them."""
    return [AnswerSection(title=section.title, lines=section.lines) for section in sections]


def answer_in(folder: Path) -> Answer | None:
    """Gives the answer in a run's folder, or None if it has none that can be read."""
    try:
        return _read(folder, (folder / "result.json").stat().st_mtime_ns)
    except (BadInput, OSError):
        return None


@functools.lru_cache(maxsize=256)
def _read(folder: Path, modified: int) -> Answer | None:
    """Reads a result once, because it holds every record and many clients poll."""
    outcome = RunFolder(folder).sound_outcome()
    if not outcome:
        return None
    sections = [section for section in summary.sections(outcome, folder) if section.place in _ON_THE_PAGE]
    if outcome.setup and outcome.setup.on_cpu:
        sections.append(summary.Section("Note", [summary.CPU_WARNING]))
    answer = Answer(headline=summary.headline(outcome), sections=shown_sections(sections))
    if not outcome.best:
        return answer
    return answer.model_copy(update=outcome.best.model_dump(include={"tokens_per_s", "confirmed"}))

"""Whether a job's dry runs can be believed, by the peaks that its trials have measured."""

from collections.abc import Iterable

from autotune.spec.notes import Note, NoteKind
from autotune.spec.record import Record
from autotune.spec.units import format_size

MAX_DISAGREEMENT = 0.1  # of the measured peak


def disagrees(record: Record) -> bool:
    """Tells whether a trial shows its dry run to be of something else than what really runs."""
    estimate, measured = record.estimate, record.peak_bytes
    if not estimate or estimate.caveat or not measured or not record.launched or record.purpose != "search":
        return False
    error = estimate.without_save().peak_bytes / measured - 1
    if record.status == "ok":
        return abs(error) > MAX_DISAGREEMENT
    return error < -MAX_DISAGREEMENT  # a trial that ended early shows only what was needed up to then


def disagreement(records: Iterable[Record]) -> Record | None:
    """Gives the first trial that disagrees with its dry run."""
    return next(filter(disagrees, records), None)


def without_dry_runs(records: list[Record]) -> list[Record]:
    """Gives the records with all left out that only dry runs said."""
    kept = [record for record in records if record.launched or not record.out_of_memory]
    return [record.model_copy(update={"estimate": None}) for record in kept]


def note_on_disagreement(record: Record) -> Note:
    """Gives the two figures, and what follows from them."""
    assert record.estimate
    measured, estimated = record.peak_bytes or 0, record.estimate.without_save().peak_bytes
    text = (
        f"Trial {record.number} had a peak of {format_size(measured)}, and its dry run {format_size(estimated)}. "
        f"They differ by more than {MAX_DISAGREEMENT:.0%}, so from then on dry runs ruled nothing out, "
        "and this answer quotes none."
    )
    return Note(NoteKind.NO_EVIDENCE, text)

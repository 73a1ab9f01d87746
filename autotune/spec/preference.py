"""What direct preference optimization means for the size of a batch."""

from autotune.spec.task import Task


def is_dpo(task: Task | None) -> bool:
    """Tells whether our own loop trains on pairs of answers."""
    return task is not None and task.objective == "dpo"


def sequences_in_a_sample(task: Task | None) -> int:
    """Gives 2 for a pair, both of whose sequences count as tokens, and else 1."""
    return 2 if is_dpo(task) else 1

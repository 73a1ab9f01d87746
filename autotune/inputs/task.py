"""The keys of a job that say how a Hugging Face model is trained."""

from autotune.inputs.job import Job
from autotune.inputs.own_code import code_place
from autotune.spec.task import Task


def task_of(job: Job) -> Task:
    """Gives what workers need of those keys."""
    return Task(
        objective=job.objective,
        quantize=job.quantize,
        images=job.images,
        image_size=job.image_size,
        freeze=job.freeze,
        code=code_place(job),
    )

"""Real trials and dry runs of chosen candidates, outside any search."""

import contextlib
import tempfile
from pathlib import Path

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.launch.pool import Pool
from autotune.store.run_folder import RunFolder
from autotune.tuning.local import in_environment, local_workers, probe
from autotune.tuning.stored_runner import StoredRunner


class Harness:
    """A harness holds one slot of a pool, and runs trials in it one at a time."""

    def __init__(self, pool, workers, folder, gpus, python=None):
        self.python = python
        self.gpus = pool.connect(gpus, 1, lambda: None)
        self.hardware = pool.reserve(1, lambda: None)
        self.estimator = Estimator(workers)
        self.pool, self.workers, self.folder = pool, workers, RunFolder(Path(folder))
        self.next_number = 0

    def space(self, **job):
        inputs = Inputs.read(read_job(None, job | {"gpus": self.gpus}))
        inputs = in_environment(inputs, self.workers, self.python, lambda: None)
        return inputs.space(inputs.setup(probe(self.workers, inputs, lambda: None), self.hardware, self.gpus))

    def start(self, trial, patience=None):
        self._runner = StoredRunner(self.pool, self.folder, patience)
        self._runner.start(self.next_number, trial)
        self.next_number += 1

    def finish(self):
        while not (record := self._runner.wait(60)):
            pass
        return record

    def run(self, trial):
        self.start(trial)
        return self.finish()


@contextlib.contextmanager
def open_harness(gpus, python=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Pool(None, Path(folder, "ray.log"), python)) as pool,
        contextlib.closing(local_workers(python=python)) as workers,
    ):
        yield Harness(pool, workers, folder, gpus, python)

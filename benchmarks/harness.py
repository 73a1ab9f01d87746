"""Real trials and dry runs of chosen candidates, outside any search."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from autotune.api.local import local_workers, probe
from autotune.api.stored_runner import StoredRunner
from autotune.launch.estimator import Estimator
from autotune.launch.pool import Pool
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.store.run_folder import RunFolder


class Harness:
    def __init__(self, pool, workers, folder, gpus):
        self.gpus = pool.connect(gpus, 1, lambda: None)
        self.hardware = pool.reserve(1, lambda: None)
        self.estimator = Estimator(workers)
        self._workers, self._runner = workers, StoredRunner(pool, RunFolder(Path(folder)), None)
        self._numbers = itertools.count()

    def space(self, **job):
        inputs = Inputs.read(read_job(None, job | {"gpus": self.gpus}))
        return inputs.space(inputs.setup(probe(self._workers, inputs, lambda: None), self.hardware, self.gpus))

    def run(self, trial):
        self._runner.start(next(self._numbers), trial)
        return self._runner.wait(3600)


@contextlib.contextmanager
def open_harness(gpus):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Pool(None, Path(folder, "ray.log"))) as pool,
        contextlib.closing(local_workers()) as workers,
    ):
        yield Harness(pool, workers, folder, gpus)

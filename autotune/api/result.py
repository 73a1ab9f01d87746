"""What `tune` and `load` return."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.export.frameworks import Export, export, parse_framework
from autotune.export.winner import Winner
from autotune.report.summary import headline
from autotune.spec.data import Candidate, Config
from autotune.spec.errors import RunFailed
from autotune.spec.notes import notes_of
from autotune.spec.outcome import Outcome
from autotune.store.migrations import with_origin
from autotune.store.run_folder import RunFolder
from autotune.tuning.stored_run import latest_outcome

if TYPE_CHECKING:
    import pandas as pd

    from autotune.search.history import Study


class Result:
    """The answer of one run, with its trials and ways to train with it."""

    def __init__(self, outcome: Outcome, folder: Path) -> None:
        self._outcome = outcome
        self.folder = folder

    @property
    def status(self) -> str:
        """`ok`, `nothing_fits`, `interrupted` or `failed`."""
        return self._outcome.status

    @property
    def ds_config(self) -> Config | None:
        """The winning config, ready for `deepspeed.initialize`. None if no config has trained."""
        return copy.deepcopy(self._outcome.best.ds_config) if self._outcome.best else None

    @property
    def knobs(self) -> Candidate | None:
        """The winner's value for each knob. None if no config has trained."""
        return dict(self._outcome.best.knobs) if self._outcome.best else None

    @property
    def trials(self) -> "pd.DataFrame":
        """A row per trial, as in trials.csv."""
        from autotune.report.table import trial_table

        return trial_table(self._outcome.trials)

    @property
    def study(self) -> "Study":
        """The trials, for Optuna's own plots."""
        return self.save_study(None)

    def save_study(self, storage: str | None) -> "Study":
        """Puts the study where Optuna's dashboard can read it, such as in "sqlite:///study.db"."""
        from autotune.search.history import study_of

        return study_of(self._outcome.trials, self.folder.name, storage)

    def to_dict(self) -> Config:
        """The content of result.json."""
        return self._outcome.model_dump(mode="json")

    def initialize(self, model: Any, model_parameters: Any = None, **optimizer_options: Any) -> Any:
        """A DeepSpeed engine for `model`, with the winner's config, its optimizer and all that is set on the model.

        `model_parameters` may be parameter groups. `optimizer_options`, such as `lr`, go to the
        optimizer, and stand in for those of the config's optimizer block if it has one.
        """
        winner = self._winner()
        from autotune.training.user_engine import start_user_engine, warn_of_another_model  # it loads torch

        warn_of_another_model(model, winner.task, winner.setup.facts.trainable_parameters)
        best, ranks = winner.best, winner.setup.dims.ranks
        return start_user_engine(model, best.ds_config, best.knobs, ranks, model_parameters, optimizer_options)

    def wrap_loader(self, loader: Any) -> Any:
        """The data loader to train with, from one that gives each rank its own samples in batches of the micro batch.

        Under sequence or tensor parallelism, ranks that work together then get their batches in turn, so that every
        update has the samples that it would have had. Under any other config, it is `loader` itself.
        """
        winner = self._winner()
        from autotune.training.user_engine import share_batches  # it loads torch

        return share_batches(loader, winner.setup.dims_of(winner.best.knobs).replica)

    def whole_state_dict(self, engine: Any) -> dict[str, Any]:
        """The whole model's weights for `save_pretrained`, however the ranks share them.

        Every rank must call it. Rank 0 gets the weights, on the host, and the others an empty dict.
        """
        from autotune.training.user_engine import whole_state_dict  # it loads torch

        return whole_state_dict(engine)

    def export(self, framework: str, out: str | os.PathLike[str] | None = None) -> Export:
        """Writes the winning config with `framework`'s own settings, by default into FOLDER/export/FRAMEWORK.

        The frameworks are deepspeed, trainer, accelerate, lightning, llama-factory and axolotl. For a run that tuned
        a command, "command" gives that command with the changes, and changed copies of the files that it names.
        """
        name = parse_framework(framework)
        winner = self._winner()
        folder = Path(out).expanduser().absolute() if out else self.folder / "export" / name
        return export(name, winner, folder)

    def _winner(self) -> Winner:
        best, setup = self._outcome.best, self._outcome.setup
        if not best or not setup:
            fix = "Run the same command again to go on" if self.status == "interrupted" else "Its report.html says why"
            raise RunFailed(f"{self.folder} has no config that trained: its status is {self.status}. {fix}.")
        return Winner(best, with_origin(setup, RunFolder(self.folder).stored_command()), notes_of(self._outcome))

    def _repr_html_(self) -> str:
        from autotune.report.page.render import render_top
        from autotune.report.page.run import top_of_run

        return render_top(top_of_run(self._outcome))

    def __repr__(self) -> str:
        return f"<Result of {self.folder}: {headline(self._outcome)}>"


class NothingFits(RuntimeError):
    """No config that was tried fits the memory. `result` holds the trials."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"Nothing that was tried fits. See {self.result.folder / 'report.html'}."


def load(folder: str | os.PathLike[str]) -> Result:
    """Gives the result of the run in `folder`."""
    run = RunFolder(Path(folder).expanduser())
    return Result(latest_outcome(run), run.path)

"""Cuts a dry run into its micro steps and updates."""

from deepspeed import DeepSpeedEngine

from autotune.dryrun.tally import Tally
from autotune.spec.data import Phase
from autotune.spec.estimate import Work
from autotune.spec.trace import Event
from autotune.training.hooks import Hooks


class Steps(Hooks):
    """Marks each stretch in the trace, and keeps the work of the latest update's stretches.

    A micro step is all that comes between two calls of `step`, however often the loss calls the model in it.
    """

    def __init__(self, tally: Tally) -> None:
        self.micro_steps: list[Work] = []
        self.update = Work()
        self._tally = tally
        self._recorder = tally.recorder
        self._engine: DeepSpeedEngine = None
        self._under_way: list[Work] = []  # the micro steps since the latest update
        self._is_updating = False

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._begin_micro_step()

    def before_step(self) -> None:
        self._under_way.append(self._tally.take())
        self._is_updating = self._engine.is_gradient_accumulation_boundary()
        if self._is_updating:
            self._recorder.record(Event.UPDATE)

    def on_phase(self, phase: Phase) -> None:
        if phase != "update":  # the observer's rehearsals come before `step` returns
            self._end_update()

    def after_step(self) -> None:
        self._end_update()
        self._begin_micro_step()

    def _begin_micro_step(self) -> None:
        self._tally.take()  # start-up or a rehearsal, which are no part of a step
        self._recorder.record(Event.MICRO_STEP)

    def _end_update(self) -> None:
        if not self._is_updating:
            return
        self._recorder.record(Event.UPDATE_ENDS)
        self.micro_steps, self.update = self._under_way, self._tally.take()
        self._under_way, self._is_updating = [], False

"""The dry runs that follow a search: they show which knobs matter, or else what would fit."""

from dataclasses import dataclass, field

from autotune.inputs.inputs import Inputs
from autotune.launch.estimator import Estimator
from autotune.search.advice import Advice
from autotune.search.advisor import Advisor
from autotune.search.answer import find_closest
from autotune.search.confirm import Confirmation
from autotune.search.effects import predictable_alternatives
from autotune.search.screening import Screening
from autotune.search.wider import advice_on_wide
from autotune.spec.data import Candidate
from autotune.spec.estimate import Timeline
from autotune.spec.notes import Note, note_fields, notes_of
from autotune.spec.outcome import Outcome
from autotune.spec.record import Record
from autotune.tuning.planner import Planner


@dataclass
class Explanation:
    """What the last dry runs add to the answer. It is filled in step by step, since the time may run out at any."""

    timeline: Timeline | None = None
    notes: list[Note] = field(default_factory=list)
    _advice: Advice | None = None

    @property
    def advice(self) -> list[str]:
        """What is known so far of what would fit."""
        return self._advice.lines() if self._advice else []

    def fill(self, inputs: Inputs, advisor: Advisor, estimator: Estimator, records: list[Record]) -> None:
        """Makes the dry runs. Those of the winner's alternatives stay with the advisor."""
        space = advisor.space
        winner = Confirmation(space, records).winner()
        if not winner:
            closest = find_closest(space, records)
            if closest:
                self._advise(closest.knobs, inputs, advisor, estimator)
        elif advisor.explorer.found:  # or else this job cannot be dry-run at all
            self.timeline = estimator.timeline(space.setup, winner.found.knobs)
            advisor.explorer.look_at(predictable_alternatives(space, winner.found.knobs, records).values())
        if inputs.has_default_space:
            self.notes = advice_on_wide(space, list(advisor.explorer.found.values()), estimator)

    def added_to(self, outcome: Outcome) -> Outcome:
        """Gives the outcome with the timeline, the remedies of its advice, and the notes."""
        remedies = self._advice.remedies() if self._advice and outcome.advice else []
        notes = note_fields(notes_of(outcome) + self.notes)
        return outcome.model_copy(update={"timeline": self.timeline, "remedies": remedies, **notes})

    def _advise(self, closest: Candidate, inputs: Inputs, advisor: Advisor, estimator: Estimator) -> None:
        estimate, setup = advisor.explorer.look(closest), advisor.space.setup
        if not estimate:
            return
        self.timeline = estimator.timeline(setup, closest)
        # What the run filled in must stay as it is while one thing at a time is changed.
        as_it_ran = inputs.changed(
            memory=setup.memory_bytes,
            host_memory=setup.host_memory_bytes,
            gpus=setup.dims.ranks,
            seq_len=setup.seq_len,
            global_batch=setup.global_batch,
        )
        planner = Planner(as_it_ran, setup.facts, setup.hardware, estimator)
        self._advice = Advice(advisor.space, planner.space, Screening(estimator, estimator.screen), estimate)
        self._advice.where_nothing_fits(setup.global_batch)

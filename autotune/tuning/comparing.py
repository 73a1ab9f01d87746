"""Plans for several GPUs in turn, on the same workers and under one deadline."""

import dataclasses
import math
from collections.abc import Callable

from autotune.inputs.gpu_list import GpuChoice
from autotune.inputs.inputs import Inputs
from autotune.predict.cost import priced_plan
from autotune.report.plan_progress import PlanProgressLine
from autotune.search.budget import Budget
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.notes import Note
from autotune.spec.prediction import PlanAnswer
from autotune.spec.stop import StopReason
from autotune.store.plan_folder import BY_GPU, PlanFolder, folder_name
from autotune.tuning.comparison import Contestant, compared
from autotune.tuning.earlier_plan import earlier_plan, hash_of_comparison, hash_of_plan, is_poorer
from autotune.tuning.plan_saving import move_to_earlier, save_plan, with_notes
from autotune.tuning.plan_search import Find, search_plan, until_stopped
from autotune.tuning.planner import Planner, open_planner
from autotune.tuning.planning import Planning


class _Share(Budget):
    """One GPU's even share of the time that is left.

    It may run over until it has a config that fits, or else a short deadline would leave every GPU without one.
    """

    def __init__(self, whole: Budget, gpus_left: int, has_an_answer: Callable[[], bool]) -> None:
        seconds = whole.seconds_left / gpus_left
        super().__init__(whole.trials, seconds if math.isfinite(seconds) else None)
        self._whole = whole
        self._has_an_answer = has_an_answer

    @property
    def stop_reason(self) -> StopReason | None:
        own_reason = super().stop_reason if self._has_an_answer() else None
        return self._whole.stop_reason or own_reason


class Comparing(Planning):
    """Makes a plan for each GPU, and saves the comparison whenever one is done."""

    def __init__(
        self,
        inputs: Inputs,
        choices: list[GpuChoice],
        find: Find | None,
        progress: PlanProgressLine,
        started: float | None = None,
    ) -> None:
        """`inputs` are what the GPUs share, and name the folder."""
        super().__init__(inputs, find, progress, started)
        self._contestants: list[Contestant] = []
        for choice in choices:
            self._contestants.append(self._contestant(choice))
        self._hash = hash_of_comparison([each.inputs for each in self._contestants], find)
        self._share = self.budget
        self._moved: list[Note] = []

    def _contestant(self, choice: GpuChoice) -> Contestant:
        inputs = self._inputs.changed(**choice.job_keys(self._inputs.job))
        if inputs.job.gpus:
            try:
                inputs.check_batch(inputs.job.gpus)
            except BadInput as error:
                raise BadInput(f"{choice.name}: {error}") from None
        folder = f"{BY_GPU}/{folder_name(choice.name)}"
        if any(folder.lower() == other.folder.lower() for other in self._contestants):  # as on a Mac's disk
            folder += f"-{len(self._contestants) + 1}"
        return Contestant(inputs, choice.card, folder)

    def _plan(self) -> PlanAnswer | None:
        for contestant in self._contestants:
            earlier = earlier_plan(self._folder_of(contestant), contestant.inputs, self._find)
            if earlier:
                contestant.plan, contestant.is_kept = _priced(earlier, contestant), True
        # Those that an earlier start did not finish go first, so that starting again gets further.
        queue = sorted(self._contestants, key=lambda each: (bool(each.plan), each.plan and not each.plan.is_cut_short))
        with until_stopped(self.budget), open_planner(queue[0].inputs, lambda: self._share.check()) as planner:
            for number, contestant in enumerate(queue):
                self.budget.check()
                self._progress.turn_to(contestant.card.name, number + 1, len(queue))
                self._share = _Share(self.budget, len(queue) - number, lambda: self._progress.has_a_best)
                self._plan_for(contestant, planner)
                if contestant is not queue[-1]:
                    self._save_all()
        answer = self._save_all()
        errors = [each.error for each in self._contestants if each.error]
        if not answer and errors and not self.budget.stop_reason:
            raise errors[0]
        return with_notes(answer, self._moved) if answer else None

    def _plan_for(self, contestant: Contestant, planner: Planner) -> None:
        job = contestant.inputs.job
        if job.command:  # what its survey has filled in holds for every GPU
            inputs = planner.inputs.changed(gpu=job.gpu, gpus=job.gpus or planner.inputs.job.gpus, price=job.price)
        else:
            inputs = dataclasses.replace(planner.inputs, job=job)
        planner = dataclasses.replace(planner, inputs=inputs, hardware=contestant.card.hardware())
        try:
            with until_stopped(self.budget):
                answer = search_plan(planner, self._find, self._share, self._progress)
                if answer and not (contestant.plan and is_poorer(answer, contestant.plan)):
                    contestant.plan, contestant.is_kept = _priced(answer, contestant), False
        except (BadInput, RunFailed) as error:  # such as a card without bf16, which says nothing of the others
            contestant.error = error

    def _save_all(self) -> PlanAnswer | None:
        answer = compared(self._contestants, self.budget.stop_reason)
        if not answer:
            return None
        with self.folder.locked():
            stored = self.folder.stored()
            if stored and stored.job_hash != self._hash:
                self._moved += move_to_earlier(self.folder)
            for contestant in self._contestants:
                self._save_own_plan(contestant)
            return save_plan(self.folder, answer, self._hash)

    def _save_own_plan(self, contestant: Contestant) -> None:
        if not contestant.plan:
            return
        folder = self._folder_of(contestant)
        folder.create()
        stored = earlier_plan(folder, contestant.inputs, self._find)
        if not stored:
            self._moved += move_to_earlier(folder)
        if not stored or stored.model_dump() != contestant.plan.model_dump() or not folder.page.exists():
            contestant.plan = save_plan(folder, contestant.plan, hash_of_plan(contestant.inputs, self._find))

    def _folder_of(self, contestant: Contestant) -> PlanFolder:
        return PlanFolder(self.folder.path / contestant.folder)


def _priced(plan: PlanAnswer, contestant: Contestant) -> PlanAnswer:
    job = contestant.inputs.job
    return priced_plan(plan, job.tokens, job.one_price)

"""What to do about a config that does not fit, or only just: the cause, the remedies, and the memory that would do."""

from autotune.knobs.families.zero import FIRST_STAGE_THAT_SHARDS, ZERO_STAGE
from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.report.remedies import describe_remedy, what_would_do
from autotune.report.saving import leaner_saves, save_warning
from autotune.search.changes import only_the_host_lacks_room
from autotune.search.frontier import Respace, for_advice
from autotune.search.gathered import held_experts, holds_experts
from autotune.search.remedies import RemedySearch
from autotune.search.screening import Screening
from autotune.search.what_would_fit import Verdict, what_would_fit
from autotune.spec.estimate import CATEGORY_NAMES, GROW_WITH_THE_BATCH, Estimate
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup
from autotune.spec.units import format_size


class Advice:
    """The advice for one config. Its dry runs can be stopped at any time, and it then gives what it has checked."""

    def __init__(self, space: Space, respace: Respace, screening: Screening, estimate: Estimate) -> None:
        respace = for_advice(respace, space.setup)
        self._space, self._respace, self._screening = space, respace, screening
        self._estimate, self._setup = estimate, space.setup
        self._search = RemedySearch(space, respace, screening, estimate)
        self._other_jobs: list[Verdict] = []
        self._is_a_miss = False  # in a run, a trial may have run out where the dry run has room
        self.shared_run = self._search.shared_run

    def for_one_config(self) -> None:
        """Looks for remedies, unless the config has room and holds no more than it needs."""
        if self._is_needed():
            self._search.search()

    def for_a_first_config(self) -> None:
        """Does so for the best of a plan. Its space has been searched, so single changes are all that is tried."""
        if self._is_needed():
            self._search.search_the_config_alone()

    def where_nothing_fits(self, global_batch: int | None) -> None:
        """Finds the changes of the job with which something would fit, and then the knobs that its space lacks."""
        self._is_a_miss = True
        estimating = self._screening.for_a_verdict
        for verdict in what_would_fit(self._space, self._respace, estimating, global_batch, self._estimate):
            self._other_jobs.append(verdict)
        if fit.share_of_limit(self._estimate, self._setup) > 1:
            self._search.search_the_config_alone()

    def remedies(self) -> list[Remedy]:
        """Gives the remedies that the lines name, in their order."""
        return [remedy for _, remedy in self._verdicts() if remedy]

    def lines(self) -> list[str]:
        """Gives the cause, the remedies, and how much memory would do."""
        estimate, setup = self._estimate, self._setup
        if not self._is_needed():
            return []
        is_short = self._is_a_miss or needs_room(estimate, setup)
        causes = what_dominates(estimate, setup) if is_short else held_experts(estimate, setup)
        remedies = [line for line, _ in self._verdicts()]
        return causes + remedies + _on_a_script(self.remedies(), setup) + what_would_do(estimate, setup)

    def _is_needed(self) -> bool:
        return self._is_a_miss or needs_room(self._estimate, self._setup) or holds_experts(self._estimate, self._setup)

    def _verdicts(self) -> list[Verdict]:
        found = self._search.remedies() if self._is_needed() else []
        return [*((describe_remedy(remedy, self._setup), remedy) for remedy in found), *self._other_jobs]


def needs_room(estimate: Estimate, setup: Setup) -> bool:
    """Tells whether a config does not fit, is tight, or makes the allocator retry."""
    return fit.share_of_limit(estimate, setup) > fit.TIGHT_SHARE or fit.is_slowed_by_retries(estimate)


def what_dominates(estimate: Estimate, setup: Setup) -> list[str]:
    """Names what takes the memory that is lacking."""
    on_the_host = _on_the_host(estimate, setup)
    if only_the_host_lacks_room(estimate, setup):
        return on_the_host
    overhead = fit.outside_allocator(setup)
    if setup.memory_bytes and setup.memory_bytes <= overhead:
        return [f"CUDA and its libraries alone take {format_size(overhead)}, which leaves no room.", *on_the_host]
    category, size = max(estimate.made_of.items(), key=lambda item: item[1])
    largest = (
        f"The largest part is {CATEGORY_NAMES[category]}: {format_size(size)}, or {size / estimate.peak_bytes:.0%}."
    )
    if category in GROW_WITH_THE_BATCH:
        largest += " More GPUs alone do not shrink that, because each holds its own micro batch."
    causes = held_experts(estimate, setup) + _on_fragmentation(estimate, setup) + _unsharded(estimate, setup)
    return [largest, *causes, *on_the_host]


def _on_the_host(estimate: Estimate, setup: Setup) -> list[str]:
    if fit.host_load(estimate, setup) <= fit.TIGHT_SHARE:
        return []
    lines = list(filter(None, [save_warning(estimate, setup)]))
    training = estimate.without_save()
    if fit.host_load(training, setup) > fit.TIGHT_SHARE:
        lines.append(f"In training, the host needs {format_size(training.host_peak_bytes)} per node.")
    return lines + leaner_saves(estimate, setup)


def _on_fragmentation(estimate: Estimate, setup: Setup) -> list[str]:
    lost = fit.fragmentation(estimate, setup)
    if not estimate.peak_bytes <= (fit.room_for_tensors(setup) or 0) < estimate.peak_bytes + lost:
        return []
    return [f"The tensors alone would fit, but fragmentation takes {format_size(lost)} more."]


def _unsharded(estimate: Estimate, setup: Setup) -> list[str]:
    """Says so where what this stage leaves whole on every device is too much by itself."""
    stage = ZERO_STAGE.of(estimate.knobs)
    whole = [category for category in ("parameters", "gradients") if stage < FIRST_STAGE_THAT_SHARDS[category]]
    size = sum(estimate.made_of.get(category, 0) for category in whole)
    room = fit.room_for_tensors(setup)
    if setup.dims.shards == 1 or not room or size <= room:
        return []
    return [
        f"zero_stage={stage} does not shard {' or '.join(whole)}. They alone take {format_size(size)} on every "
        f"{setup.device_word}, which has room for {format_size(room)} of tensors."
    ]


def _on_a_script(remedies: list[Remedy], setup: Setup) -> list[str]:
    if not setup.script or not remedies:
        return []
    line = "Our options only try a change out. To train with it, make it in your own command and files."
    length_name = setup.script.survey.length_limit_name
    if length_name and any("seq_len" in remedy.job for remedy in remedies):
        line += f" There, the sequence length is {length_name}."
    return [line]

"""The changes of a job with which something in its space would fit, where nothing does."""

from collections.abc import Iterator

from autotune.knobs.space import Space
from autotune.report.remedies import describe_job_keys, describe_result
from autotune.search import frontier
from autotune.search.changes import Change, lighter_models
from autotune.search.finding import Finding
from autotune.search.screening import Estimating
from autotune.search.starting_points import leanest
from autotune.spec.data import Config
from autotune.spec.estimate import Estimate
from autotune.spec.remedy import Remedy
from autotune.spec.units import counted

Verdict = tuple[str, Remedy | None]  # a line of advice, and its remedy unless it says that something does not help

_LIGHTER = {"freeze": "A frozen vision tower", "quantize": "QLoRA", "lora_rank": "LoRA"}  # by the key that tells


def what_would_fit(
    space: Space, respace: frontier.Respace, estimating: Estimating, global_batch: int | None, closest: Estimate
) -> Iterator[Verdict]:
    """Gives each kind of change as soon as it is dry-run. `global_batch` is None if it grows with the ranks."""
    setup, jobs = space.setup, _ChangedJobs(space, respace, estimating, closest)

    wider = frontier.changed_space(respace, space="low_memory", set={})
    is_wider = wider and wider.identity(leanest(wider, 3)) != space.identity(leanest(space, 3))
    if is_wider and jobs.fits({"space": "low_memory"}):
        means = "stage 3 and checkpointing" if setup.on_cpu else "stage 3, checkpointing and offload"
        yield jobs.verdict({"space": "low_memory"}, f"A wider search with {means}, and no --set,")

    counts = frontier.gpu_counts(respace, global_batch, setup.card.per_node)
    larger_counts = [count for count in counts if count > setup.dims.ranks]
    gpus = frontier.fewest_gpus(larger_counts, lambda count: jobs.fits({"gpus": count}))
    if gpus:
        yield jobs.verdict({"gpus": gpus}, counted(gpus, setup.device_word))
    elif larger_counts:
        yield f"More {setup.device_word}s do not help: even {larger_counts[-1]} should not fit.", None

    seq_len = frontier.longest_sequence(
        setup.seq_len, lambda length: jobs.fits({"seq_len": length}), setup.facts.images
    )
    if not seq_len:
        yield "A shorter sequence does not help.", None
    elif seq_len < setup.seq_len:
        yield jobs.verdict({"seq_len": seq_len}, f"A sequence length of {seq_len}")

    for keys in lighter_models(setup):
        if jobs.fits(keys):
            yield jobs.verdict(keys, next(name for key, name in _LIGHTER.items() if key in keys))
            if "lora_rank" in keys:  # then nobody needs to quantize as well
                return


class _ChangedJobs:
    """Dry-runs the leanest config of the job with other keys, and keeps those that should fit."""

    def __init__(self, space: Space, respace: frontier.Respace, estimating: Estimating, closest: Estimate) -> None:
        self._respace, self._estimating = respace, estimating
        self._closest = Finding(Change(), space.setup, closest)
        self._fitting: dict[str, Finding] = {}

    def fits(self, keys: Config) -> bool:
        """Tells whether something should fit with these keys."""
        without_pins: Config = {"set": {}} if "space" in keys else {}
        space = frontier.changed_space(self._respace, **keys, **without_pins)
        estimate = frontier.leanest_fit(space, self._estimating) if space else None
        if not space or not estimate:
            return False
        own = self._closest.estimate.knobs
        knobs = {name: value for name, value in estimate.knobs.items() if own.get(name) != value}
        global_batch = space.setup.global_batch
        grown = {} if global_batch == self._closest.setup.global_batch else {"global_batch": global_batch}
        self._fitting[str(keys)] = Finding(Change(knobs, keys | grown), space.setup, estimate)
        return True

    def verdict(self, keys: Config, subject: str) -> Verdict:
        """Gives the advice for keys that `fits` has found to be enough."""
        finding = self._fitting[str(keys)]
        remedy = finding.remedy_for(self._closest)
        verb = "may" if finding.setup.modelled.left_out else "should"
        warning = ", which changes what is learned" if remedy.changes_training else ""
        result = describe_result(remedy, finding.setup, has_verdict=False)
        return f"{subject} {verb} fit, by {describe_job_keys(remedy)}{warning}. Its smallest config {result}", remedy

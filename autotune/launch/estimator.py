"""Dry-runs candidates, each in a process of its own."""

import contextlib
import importlib.metadata
import time
from collections.abc import Callable

from autotune.dryrun.request import DryRank, DryRequest
from autotune.dryrun.step_time import predict_seconds
from autotune.launch.workers import Workers
from autotune.spec.data import Candidate
from autotune.spec.errors import RunFailed
from autotune.spec.estimate import Estimate, Timeline
from autotune.spec.knobs import OFFLOADS
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial, TrialLength

TESTED_DEEPSPEED = "0.20."
_MOST_SECONDS = 600
# From the second micro step on, memory repeats itself.
_TWO_UPDATES = TrialLength(least_timed=0, most_timed=0, most_accumulation=2)


class Estimator:
    def __init__(self, workers: Workers, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called while a dry run goes on, and may raise to end it."""
        self._workers, self._check = workers, check
        self._done: dict[str, DryRank] = {}  # candidates that differ only in what cannot be dry-run share one
        self._deepspeed = importlib.metadata.version("deepspeed")

    def __call__(self, setup: Setup, candidate: Candidate, shortcuts: bool = True) -> Estimate | str:
        """An estimate, or why there is none."""
        if not setup.model and not setup.factory:
            return "the script's model cannot be rebuilt from a Hugging Face config"
        request, caveat = self._request(setup, candidate, shortcuts)
        accumulation = request.trial.accumulation
        try:
            first = self._run(request)
            ranks = [first, *(self._run(request.model_copy(update={"rank": rank})) for rank in first.other_ranks)]
        except RunFailed as error:
            return " ".join(str(error).split())[:300]
        fullest = max(ranks, key=lambda rank: rank.peak_bytes)
        peaks = {phase: max(rank.phase_peak_bytes[phase] for rank in ranks) for phase in first.phase_peak_bytes}
        steps = [(first.micro_step, accumulation - 1), (first.boundary_step, 1)]
        return Estimate(
            knobs=candidate,
            peak_bytes=fullest.peak_bytes,
            peak_phase=max(peaks, key=peaks.__getitem__),
            phase_peak_bytes=peaks,
            made_of=fullest.made_of,
            host_peak_bytes=setup.ranks_per_node
            * max(rank.peak_bytes if setup.on_cpu else rank.host_bytes for rank in ranks),
            work=first.micro_step * (accumulation - 1) + first.boundary_step + first.update,
            predicted_seconds=predict_seconds(steps, first.update, setup, candidate),
            caveat=caveat,
        )

    def timeline(self, setup: Setup, candidate: Candidate) -> Timeline | None:
        """Of rank 0. It takes a dry run of its own, because only one candidate in a run needs it."""
        with contextlib.suppress(RunFailed):
            request = self._request(setup, candidate)[0].model_copy(update={"wants_timeline": True})
            return self._run(request).timeline
        return None

    def _request(self, setup: Setup, candidate: Candidate, shortcuts: bool = True) -> tuple[DryRequest, str | None]:
        """With the caveat, if it is only for the nearest config that can be dry-run."""
        knobs, caveat = _nearest_without_data(candidate)
        if "optimizer" in setup.absent_knobs:
            knobs["optimizer"] = "adamw_torch"
            caveat = "the script's own optimizer cannot be dry-run, so these are the figures for AdamW"
        if not self._deepspeed.startswith(TESTED_DEEPSPEED):
            caveat = f"dry runs are tested with DeepSpeed {TESTED_DEEPSPEED}x, and this is {self._deepspeed}"
        trial = Trial.of(setup.model_copy(update={"script": None}), knobs, _TWO_UPDATES)
        return DryRequest(trial=trial, rank=0, capability=setup.card.capability, shortcuts=shortcuts), caveat

    def _run(self, request: DryRequest) -> DryRank:
        key = request.model_dump_json()
        if key in self._done:
            return self._done[key]
        worker = self._workers.start("autotune.dryrun.rank:dry_run", request.model_dump())
        started = time.monotonic()

        def check() -> None:
            self._check()
            if time.monotonic() - started > _MOST_SECONDS:
                raise RunFailed(f"it took more than {_MOST_SECONDS} s")

        try:
            return self._done.setdefault(key, DryRank(**worker.answer(check)))
        finally:
            worker.kill()


def _nearest_without_data(candidate: Candidate) -> tuple[Candidate, str | None]:
    knobs, caveat = dict(candidate), None
    if knobs.get("attention") == "flash_attention_2":
        knobs["attention"] = "sdpa"  # which calls the same kernel, and needs no package
    if knobs["compile"]:
        knobs["compile"], caveat = False, "compiled code cannot be dry-run, so these are the figures without compile"
    for name in OFFLOADS:
        if knobs.get(name) == "nvme":
            knobs[name], caveat = "cpu", "NVMe offload cannot be dry-run, so these are the figures for host offload"
    return knobs, caveat

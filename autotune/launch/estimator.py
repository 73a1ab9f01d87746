"""Dry-runs candidates, each in a process of its own."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from autotune.knobs.build import build_trial
from autotune.knobs.families.allocator import EXPANDABLE_SEGMENTS
from autotune.knobs.families.attention import ATTENTION
from autotune.knobs.families.compile import COMPILE
from autotune.knobs.families.hpz import HPZ_PARTITION_SIZE
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.miniature import miniature_of
from autotune.knobs.registry import knobs_in
from autotune.launch.dry_script import DryScript
from autotune.launch.workers import Workers
from autotune.predict.estimates import DryRuns, estimate_of
from autotune.spec.data import Candidate, Config, get_key
from autotune.spec.dry_run import DryRank, DryRequest, Miniature
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import Caveat, Estimate, NoEstimate, Timeline
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.not_modelled import as_modelled
from autotune.spec.setup import Setup
from autotune.spec.trial import TrialLength
from autotune.spec.versions import NEWEST_TESTED_DEEPSPEED, version_numbers
from autotune.spec.workload import Launch
from autotune.worker import calls
from autotune.worker.call import Call, Reply, Request

_MAX_SECONDS = 600  # a dry run takes seconds, so one that takes this long is stuck
_MAX_REASON_LENGTH = 300  # a reason is shown within a line of the answer
_MICRO_STEPS_FOR_MEMORY = 2  # from the second on, memory repeats itself
_MICRO_STEPS_FOR_TIME = 3  # the first, an ordinary one, and the last
_MINIATURES_ERROR = 0.1  # in the number of parameters; beyond it, the model's layers are not alike


class Estimator:
    """An estimator dry-runs a candidate's fullest ranks, and makes one `Estimate` of them."""

    def __init__(self, workers: Workers, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called while a dry run goes on, and may raise to end it."""
        self.workers = workers
        self._check = check
        self._done: dict[str, Any] = {}  # candidates that differ only in what cannot be dry-run share one
        self._script: DryScript | None = None
        self._starting = threading.Lock()

    def script(self, launch: Launch, hardware: Hardware, gpus: int, fallback: Config) -> DryScript:
        """Gives the job's script, which the first call starts. `fallback` is the config for one that has none."""
        with self._starting:
            self._script = self._script or DryScript(self.workers, launch, hardware, gpus, fallback)
            return self._script

    def close(self) -> None:
        """Ends the script, if it was started."""
        if self._script:
            self._script.close()

    def __call__(self, setup: Setup, candidate: Candidate, shortcuts: bool = True) -> Estimate | NoEstimate:
        """Gives an estimate, or why there is none."""
        dry_runs = self.dry_runs(setup, candidate, shortcuts)
        return dry_runs if isinstance(dry_runs, NoEstimate) else estimate_of(dry_runs, setup, candidate)

    def dry_runs(self, setup: Setup, candidate: Candidate, shortcuts: bool = True) -> DryRuns | NoEstimate:
        """Gives all that an estimate is made from."""
        if reason := _why_not(setup):
            return NoEstimate(reason)
        request, caveat = _request(setup, candidate, shortcuts)
        try:
            first = self._run(request, setup)
            others = [self._run(_for_other_rank(request, rank), setup) for rank in first.other_ranks]
        except RunFailed as error:
            return NoEstimate(" ".join(str(error).split())[:_MAX_REASON_LENGTH])
        return _gathered([first, *others], request, caveat, setup, candidate)

    def screen(self, setup: Setup, candidate: Candidate) -> Estimate | None:
        """Gives a rough estimate from the model's miniature, or None where it has none that stands for it."""
        small = None if _why_not(setup) else miniature_of(setup, candidate)
        if not small:
            return None
        small_setup, small_candidate, miniature = small
        request, caveat = _request(small_setup, small_candidate, miniature=miniature)
        try:
            facts = self.facts(
                calls.ModelRequest(model=small_setup.model, lora=setup.lora, task=setup.task, seq_len=setup.seq_len)
            )
            if abs(facts.parameters * miniature.scale / setup.facts.parameters - 1) > _MINIATURES_ERROR:
                return None
            rank = self._run(request, setup)
        except (RunFailed, BadInput):  # the whole model may well run, and else tells why not
            return None
        dry_runs = _gathered([rank], request, caveat, setup, candidate)
        return estimate_of(dry_runs._replace(scale=miniature.scale), setup, candidate)

    def timeline(self, setup: Setup, candidate: Candidate) -> Timeline | None:
        """Gives rank 0's timeline, from the candidate's dry run."""
        request, _ = _request(setup, candidate)
        try:
            return self._run(request, setup).timeline
        except RunFailed:
            return None

    def facts(self, request: calls.ModelRequest) -> ModelFacts:
        """Describes a model that differs from the job's."""
        return self._ask(calls.PROBE_MODEL, request)

    def _run(self, request: DryRequest, setup: Setup) -> DryRank:
        script = request.trial.script
        if not script:
            return self._ask(calls.DRY_RUN, request)
        key = request.model_dump_json()
        if key not in self._done:
            started = self.script(script.launch, setup.hardware, setup.gpus, setup.base)
            self._done[key] = started.dry_run(request, self._check)
        rank: DryRank = self._done[key]
        return rank

    def _ask(self, call: Call[Request, Reply], request: Request) -> Reply:
        key = json.dumps(call.message(request))
        if key not in self._done:
            self._done[key] = self._wait_for(call, request)
        reply: Reply = self._done[key]
        return reply

    def _wait_for(self, call: Call[Request, Reply], request: Request) -> Reply:
        self._check()
        worker = self.workers.start(call, request)
        started = time.monotonic()

        def check() -> None:
            self._check()
            if time.monotonic() - started > _MAX_SECONDS:
                raise RunFailed(f"it took more than {_MAX_SECONDS} s")

        try:
            return worker.answer(check)
        except RunFailed:
            self._check()  # a scheduler signals all of a job's processes, and then the config is not to blame
            raise
        finally:
            worker.kill()


def _why_not(setup: Setup) -> str | None:
    if not setup.model and not setup.factory and not _runs_the_script(setup):
        cause = f"{setup.script.why_not_dry}, and " if setup.script and setup.script.why_not_dry else ""
        return f"{cause}the script's model cannot be rebuilt from a Hugging Face config"
    if setup.dry_runs_on_other_libraries and not setup.python:
        return (
            f"{setup.capabilities.library('torch')} cannot dry-run a GPU. Install the tuner in an environment of "
            "its own, as pipx does, and give this one with --python"
        )
    return None


def _runs_the_script(setup: Setup) -> bool:
    return setup.script is not None and setup.script.dry_route == "script"


def _script_keeps(knob: str, setup: Setup) -> bool:
    """A script's flash attention has a stand-in, and its own call to compile cannot be undone."""
    assert setup.script
    return knob == ATTENTION.name or (knob == COMPILE.name and knob in setup.script.survey.pinned)


def _request(
    setup: Setup, candidate: Candidate, shortcuts: bool = True, miniature: Miniature | None = None
) -> tuple[DryRequest, Caveat | None]:
    """Gives the request for rank 0, with a caveat if it is only for the nearest config that can be dry-run."""
    knobs, caveat = _nearest_without_data(candidate)
    changes: Config = {}
    if _runs_the_script(setup):
        knobs |= {name: value for name, value in candidate.items() if _script_keeps(name, setup)}
    elif setup.script:
        changes = {"script": None, "replay": setup.script.survey.batch if setup.script.dry_route else None}
    if setup.has_scripts_optimizer and not _runs_the_script(setup):
        knobs[OPTIMIZER.name] = "adamw_torch"
        caveat = Caveat("the script's own optimizer cannot be dry-run", "for AdamW")
    deepspeed = setup.capabilities.versions.get("deepspeed", "")
    if version_numbers(deepspeed)[:2] > version_numbers(NEWEST_TESTED_DEEPSPEED):
        caveat = Caveat(f"dry runs are tested up to DeepSpeed {NEWEST_TESTED_DEEPSPEED}, and this is {deepspeed}")
    length = _two_updates(_micro_steps_to_run(setup, knobs, shortcuts))
    trial = build_trial(setup, knobs)
    ds_config = as_modelled(trial.ds_config, setup.hardware)
    if ds_config != trial.ds_config:
        caveat = caveat or Caveat("some settings of the base config cannot be dry-run", "without them")
    request = DryRequest(
        trial=trial.model_copy(update=changes | {"length": length, "ds_config": ds_config}),
        rank=0,
        ranks_per_node=setup.ranks_per_node,
        capability=setup.card.capability,
        shortcuts=shortcuts,
        miniature=miniature,
        saver=setup.script.survey.framework if setup.script else None,
        fast_kernels=setup.fast_kernels,
    )
    return request, caveat


def _micro_steps_to_run(setup: Setup, knobs: Candidate, shortcuts: bool) -> int:
    """Gives the number of kinds of micro step that the candidate has, for each need only be run once."""
    if setup.on_cpu:
        return _MICRO_STEPS_FOR_MEMORY
    stage, is_offloaded = ZERO_STAGE.of(knobs), OFFLOAD_OPTIMIZER.is_on(knobs)
    adds_whole_gradients = stage < 2 or (stage == 2 and is_offloaded)  # which the first micro step does not
    if adds_whole_gradients or HPZ_PARTITION_SIZE.is_on(knobs) or not shortcuts:
        return _MICRO_STEPS_FOR_TIME
    if stage == 2 or is_offloaded or get_key(setup.base, "data_types.grad_accum_dtype"):
        return _MICRO_STEPS_FOR_MEMORY
    return 1  # stage 3 reduces every gradient at once, into buffers that it has from the start


def _two_updates(micro_steps: int) -> TrialLength:
    return TrialLength(least_timed=0, most_timed=0, most_accumulation=micro_steps)


def _for_other_rank(request: DryRequest, rank: int) -> DryRequest:
    trial = request.trial.model_copy(update={"length": _two_updates(_MICRO_STEPS_FOR_MEMORY)})
    return request.model_copy(update={"rank": rank, "trial": trial})


def _gathered(
    ranks: list[DryRank], request: DryRequest, caveat: Caveat | None, setup: Setup, candidate: Candidate
) -> DryRuns:
    return DryRuns(
        ranks=ranks,
        accumulation=request.trial.accumulation,
        caveat=caveat,
        allocator_settings=EXPANDABLE_SEGMENTS.settings(candidate, setup),
        has_flash_attention_3=ATTENTION.is_flash_3(candidate),
    )


def _nearest_without_data(candidate: Candidate) -> tuple[Candidate, Caveat | None]:
    """Gives the nearest candidate that can be dry-run, and the first caveat about it."""
    nearest: Candidate = {}
    first_caveat = None
    for knob in knobs_in(candidate):
        nearest[knob.name], caveat = knob.for_dry_run(candidate[knob.name])
        first_caveat = first_caveat or caveat
    nearest.pop(EXPANDABLE_SEGMENTS.name, None)  # so that a config without this knob shares the dry run too
    return nearest, first_caveat

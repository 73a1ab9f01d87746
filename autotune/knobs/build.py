"""Turns a candidate into a DeepSpeed config, and into a trial."""

import copy

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.registry import KNOBS
from autotune.spec.data import Candidate, Config
from autotune.spec.estimate import Estimate
from autotune.spec.record import Purpose
from autotune.spec.setup import Setup
from autotune.spec.trial import Trial, TrialLength
from autotune.spec.workload import Script

# Where batches differ in length, every trial times this many updates. Fewer would let one odd batch decide.
_UPDATES_OF_VARYING_LENGTH = 5
_SAMPLES_OF_VARYING_LENGTH = 128  # of a replica in one of those updates; a larger update is extrapolated


def build_config(setup: Setup, candidate: Candidate) -> Config:
    """Gives the base config with the candidate's knobs in it, ready for `deepspeed.initialize`."""
    config = copy.deepcopy(setup.base)
    for knob in KNOBS.values():
        knob.write(config, candidate, setup)
    return config


def build_trial(
    setup: Setup,
    candidate: Candidate,
    length: TrialLength | None = None,
    purpose: Purpose = "search",
    estimate: Estimate | None = None,
) -> Trial:
    """Gives all that a rank needs to run the candidate."""
    # A check needs weights and batches of its own, so it runs in our loop.
    script = None if purpose == "check" else setup.script
    return Trial(
        model=setup.model,
        seq_len=setup.seq_len,
        precision=setup.precision,
        device=setup.hardware.device,
        gpus=setup.dims.ranks,
        memory_bytes=setup.memory_bytes,
        host_memory_bytes=setup.host_memory_bytes,
        seed=setup.seed,
        knobs=candidate,
        ds_config=build_config(setup, candidate),
        length=_length_for(script, length or TrialLength(), MICRO_BATCH.of(candidate)),
        purpose=purpose,
        estimate=estimate,
        lora=setup.lora,
        task=setup.task,
        images=setup.facts.images,
        generate=setup.generate,
        factory=setup.factory,
        script=script,
        rows_per_sample=setup.script.survey.rows_per_sample if setup.script else 1,
    )


def _length_for(script: Script | None, length: TrialLength, micro_batch: int) -> TrialLength:
    survey = script.survey if script else None
    changes: Config = {}
    if survey and survey.lengths_vary:  # always as many updates and samples, so that all trials time the same tokens
        changes["least_timed"] = changes["most_timed"] = _UPDATES_OF_VARYING_LENGTH
        changes["ample_seconds"] = None
        if length.most_accumulation:
            changes["most_accumulation"] = max(length.most_accumulation, _SAMPLES_OF_VARYING_LENGTH // micro_batch)
    if survey and survey.sets_accumulation:
        changes["most_accumulation"] = None
    return length.model_copy(update=changes)

"""A job with its files read, and the step from there to a setup."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.inputs import job_defaults
from autotune.inputs.base.base_config import filled, stated
from autotune.inputs.base.base_file import BaseFile, read_base
from autotune.inputs.batch_sizes import base_micro_batch, global_batch_of, stated_global_batch
from autotune.inputs.command.modelled import describe_script
from autotune.inputs.command.script_files import scripts_digest
from autotune.inputs.command.words import is_wrapper
from autotune.inputs.factory import pack_factory
from autotune.inputs.fast_kernels import assumed_kernels
from autotune.inputs.fp8 import with_fp8_settled
from autotune.inputs.identity import identity_of, released_identities, short_hash
from autotune.inputs.interpreter import interpreter_at
from autotune.inputs.job import Job
from autotune.inputs.layout import baseline_layout, widest_replica
from autotune.inputs.model_config import read_model_config
from autotune.inputs.space_file import read_space, space_name
from autotune.inputs.task import task_of
from autotune.inputs.workload_keys import check_workload
from autotune.knobs.families.attention import ATTENTION
from autotune.knobs.knob import Listing
from autotune.knobs.registry import describe
from autotune.knobs.space import Space
from autotune.predict.gpus import spec_of, stand_in_for
from autotune.spec.capabilities import Capabilities
from autotune.spec.data import Candidate, Config
from autotune.spec.deepspeed_keys import DEEPCOMPILE_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.gpu import GpuSpec
from autotune.spec.limits import MAX_NAME_BYTES
from autotune.spec.machine_warnings import few_cores, shared_gpu
from autotune.spec.not_modelled import describe_base
from autotune.spec.parallel import ParallelDims
from autotune.spec.setup import Setup
from autotune.spec.workload import Factory, Lora, Script, Survey


@dataclass(frozen=True)
class Inputs:
    """A job together with the content of the files that it names."""

    job: Job
    model: Config  # the Hugging Face config, or empty if there is none
    base: Config  # with its "auto" values; after a survey, the script's own
    listing: Listing
    base_file: BaseFile
    factory: Factory | None = None
    script: Script | None = None  # once it has been surveyed
    has_trials: bool = True  # and is not only dry-run
    notes: list[str] = field(default_factory=list)
    # Once the training environment has been probed:
    python: str | None = None
    capabilities: Capabilities = field(default_factory=Capabilities)

    @classmethod
    def read(cls, job: Job, check_batch: bool = True) -> "Inputs":
        """Reads the job's files, and checks everything that can be checked without loading torch."""
        check_workload(job)
        if job.python and not job.server:
            interpreter_at(job.python)
        base_file = read_base(job.base)
        inputs = cls(job, model={}, base=base_file.config, listing=read_space(job.space), base_file=base_file)
        if job.gpus and check_batch and not job.command:
            inputs.check_batch(job.gpus)
        if callable(job.model):
            return replace(inputs, factory=pack_factory(job.model, job.batches, job.loss))
        if isinstance(job.model, Factory):
            return replace(inputs, factory=job.model)
        if job.model is not None:
            return replace(inputs, model=read_model_config(job.model))
        return inputs

    @property
    def model_name(self) -> str:
        """The name by which answers and folders know the workload."""
        if self.job.command:
            scripts = [word for word in self.job.command if word.endswith(".py")]
            if is_wrapper(self.job.command):  # in which one word may be a whole line for a shell
                words = " ".join(self.job.command).split()
                scripts = [word for word in words if word.endswith((".py", ".sh", ".yaml", ".yml"))]
            return scripts[0] if scripts else "script"
        if self.factory:
            return self.factory.name
        if isinstance(self.job.model, str):
            return self.job.model
        return str(self.model["model_type"])

    @property
    def survey(self) -> Survey | None:
        """What the job's script does when left to itself, once that is known."""
        return self.script.survey if self.script else None

    @property
    def lora(self) -> Lora | None:
        """The adapters that the script has, or that the job asks for."""
        if self.survey:
            return self.survey.lora
        if self.job.lora_rank:
            return Lora(rank=self.job.lora_rank, targets=self.job.lora_targets)
        return None

    @property
    def fixed_global_batch(self) -> int | None:
        """The global batch, or None where it follows the number of ranks."""
        return self.job.global_batch or stated_global_batch(self.base, self.job.gpus or 1)

    @property
    def has_default_space(self) -> bool:
        """Whether the job searches the space that it gets when it names none."""
        return space_name(self.job.space) == "default"

    @property
    def layout(self) -> Candidate:
        """The baseline's sequence, tensor and expert parallel sizes."""
        return baseline_layout(self.base, self.job.baseline)

    def changed(self, **changes: Any) -> "Inputs":
        """Gives these inputs with other values for keys of the job, for asking what would be."""
        listing = read_space(changes["space"]) if "space" in changes else self.listing
        return replace(self, job=self.job.model_copy(update=changes), listing=listing)

    def identity(self) -> Config:
        """Gives what makes two jobs the same job."""
        return identity_of(self.job, self.model, self.base, self.listing, self._code_digest())

    def folder(self) -> Path:
        """Gives the run's folder: the one that the job names, or else one that only this job has."""
        if self.job.out:
            return Path(self.job.out)
        name = Path(self.model_name).name.removesuffix(".py")
        name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        identity = self.identity()
        folders = [Path("runs") / f"{name}-{short_hash(each)}" for each in (identity, *released_identities(identity))]
        return next((folder for folder in folders if folder.is_dir()), folders[0])

    def check_batch(self, gpus: int) -> None:
        """Raises `BadInput` if this many ranks cannot make the job's global batch."""
        global_batch_of(self.job, self.base, *self._dims(gpus))

    def space(self, setup: Setup) -> Space:
        """Gives the candidates of this job."""
        return Space(setup, self.listing, self.job.baseline, self.job.set)

    def setup(self, facts: ModelFacts, hardware: Hardware, gpus: int, per_node: int | None = None) -> Setup:
        """Fills in whatever the job leaves open, and notes what was assumed."""
        job = self.job
        dims, widest = self._dims(gpus)
        notes = [*self.base_file.warnings, *self.notes, *self._notes_on_environment(hardware)]
        if job.gpu and job.gpu.name != hardware.name:
            notes.append(f"gpu: trials run on this machine's {hardware.name}. {job.gpu.name} is for estimate and plan.")
        notes += filter(None, [self._note_on_unknown_gpu(hardware)])

        precision = job_defaults.precision_of(job, self.base, hardware)
        base, assumed = filled(self.base, facts.hidden_size, precision)
        if assumed:
            values = ", ".join(f"{key}={value}" for key, value in assumed.items())
            notes.append(f'These were "auto" and now hold the Trainer\'s defaults. Put yours in: {values}.')

        global_batch = global_batch_of(job, self.base, dims, widest)
        micro_batch = base_micro_batch(self.base, global_batch, dims)
        if micro_batch:
            base[MICRO_BATCH_KEY] = micro_batch
        if not job.global_batch:
            notes.append(f"The global batch is {global_batch}. Give --global-batch for another.")
        if stated(self.base, GLOBAL_BATCH_KEY) != stated_global_batch(self.base, gpus):
            notes.append(f"{GLOBAL_BATCH_KEY} counts each sample once for every tensor parallel rank that works on it.")

        seq_len = job_defaults.seq_len_of(job, facts, self.script is not None, notes)
        memory_bytes = job_defaults.memory_limit_of(job, hardware, dims, notes)
        host_memory_bytes = job_defaults.host_memory_limit_of(job, hardware, notes)
        fast_kernels, about_kernels = assumed_kernels(
            facts, hardware, self.capabilities, is_named=job.python is not None
        )
        modelled = facts.modelled + about_kernels + describe_base(base, hardware)
        modelled += describe_script(self.script, is_measured=self.has_trials)
        card = self._gpu_spec(hardware, per_node)
        if not self.script:  # whose survey has seen the device
            modelled = with_fp8_settled(modelled, hardware, card, self.has_trials)
        notes += modelled.notes
        return Setup(
            model_name=_shown(self.model_name),
            model=self.model,
            facts=facts,
            hardware=hardware,
            card=card,
            gpus=gpus,
            seq_len=seq_len,
            global_batch=global_batch,
            precision=precision,
            memory_bytes=memory_bytes,
            host_memory_bytes=host_memory_bytes,
            base=base,
            base_is_stock=job.base is None,
            nvme_path=job_defaults.nvme_path_of(job, base),
            seed=job.seed,
            notes=notes,
            assumed_keys=self.survey.auto_keys if self.survey else list(assumed),
            optimizers=job.optimizers,
            lora=self.lora,
            generate=job.generate,
            factory=self.factory,
            script=self.script,
            absent_knobs=self._absent_knobs(facts),
            python=self.python,
            capabilities=self.capabilities,
            layout=self.layout,
            base_asks_for_deepcompile=bool(stated(base, DEEPCOMPILE_KEY)),
            widest_replica=widest.replica,
            task=task_of(job),
            fast_kernels=fast_kernels,
            modelled=modelled,
        )

    def _dims(self, gpus: int) -> tuple[ParallelDims, ParallelDims]:
        """Gives the baseline's layout, and one with as few replicas as the job allows."""
        dims = ParallelDims.of(gpus, self.layout)
        if gpus % dims.replica or gpus % dims.expert:
            sizes = describe({name: size for name, size in self.layout.items() if size != 1})
            needed = math.lcm(dims.replica, dims.expert)
            raise BadInput(
                f"gpus: {sizes} needs a multiple of {needed} ranks, and there are {gpus}. Give --gpus {needed}."
            )
        return dims, ParallelDims(gpus, sequence=widest_replica(gpus, self.layout, self.listing, self.job.set))

    def _notes_on_environment(self, hardware: Hardware) -> list[str]:
        library = self.capabilities.library
        notes: list[str] = []
        if hardware.device == "cuda" and hardware.cores_per_rank is not None:  # which it is where trials run
            notes += filter(None, [few_cores(hardware), shared_gpu(hardware)])  # these two make the speeds less true
        if self.python:
            notes.append(f"This holds for {self.python}, with {library('deepspeed')} and {library('torch')}.")
        for key in self.capabilities.missing_keys:
            if key in self.base:
                notes.append(f"{key}: {library('deepspeed')} does not have this key yet, and ignores it.")
        if self.python and self.capabilities.cannot_dry_run(hardware.device):
            notes.append(
                f"Your {library('torch')} cannot dry-run a GPU, so dry runs use the tuner's own libraries, "
                "whose memory may differ from that of yours. Only what is far over the limit is ruled out by them."
            )
        return notes

    def _code_digest(self) -> str | None:
        if self.factory:
            return self.factory.digest
        return scripts_digest(self.job.command) if self.job.command else None

    def _gpu_spec(self, hardware: Hardware, per_node: int | None) -> GpuSpec:
        spec = self._given_gpu(hardware) or spec_of(hardware)
        return spec.model_copy(update={"per_node": per_node or spec.per_node})

    def _given_gpu(self, hardware: Hardware) -> GpuSpec | None:
        """Gives the job's own figures, if they are those of this hardware."""
        given = self.job.gpu
        return given if given and given.name == hardware.name else None

    def _note_on_unknown_gpu(self, hardware: Hardware) -> str | None:
        stand_in = None if self._given_gpu(hardware) else stand_in_for(hardware)
        if not stand_in:
            return None
        return (
            f"{hardware.name} is not a known GPU, so the rates of the {stand_in.name} stand in for those that were "
            "not measured. A job file can describe it under gpu, by that name."
        )

    def _absent_knobs(self, facts: ModelFacts) -> list[str]:
        absent = []
        if not facts.attentions:
            absent.append(ATTENTION.name)
        if self.survey:
            absent += self.survey.absent_knobs
        return absent


def _shown(name: str) -> str:
    """Gives a folder such as "." by its own name."""
    return Path(name).resolve().name if Path(name).name in ("", "..") else name

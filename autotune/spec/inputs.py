"""A job with its files read, and the step from there to a setup."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.spec import base_config
from autotune.spec.base_file import BaseFile, read_base
from autotune.spec.batch_sizes import base_micro_batch, global_batch_of
from autotune.spec.cards import card_of
from autotune.spec.command import read_command
from autotune.spec.data import Config, get_key
from autotune.spec.errors import BadInput
from autotune.spec.factory import pack_factory
from autotune.spec.facts import Hardware, ModelFacts, Precision
from autotune.spec.job import Job
from autotune.spec.knobs import OFFLOADS
from autotune.spec.model_config import read_model_config
from autotune.spec.script_files import scripts_digest
from autotune.spec.setup import Setup
from autotune.spec.space import Space
from autotune.spec.space_file import Listing, read_space
from autotune.spec.units import format_size
from autotune.spec.workload import Factory, Lora, Script, Survey

DEFAULT_SEQ_LEN = 1024
USABLE_SHARE = 0.95  # of free memory, where no limit is given

# These may change between one start of a run and the next. Files count by their content.
_NOT_IDENTITY = {"gpu", "warm_start", "trials", "time", "trial_timeout", "out", "ray_address", "server"}
_BY_CONTENT = {"model", "batches", "loss", "base", "space"}
_OF_A_MODEL = ("lora_rank", "lora_targets", "generate")
_OF_THE_SCRIPT = ("model", "baseline", "optimizers", *_OF_A_MODEL)


@dataclass(frozen=True)
class Inputs:
    job: Job
    model: Config
    base: Config
    listing: Listing
    base_file: BaseFile
    factory: Factory | None = None
    script: Script | None = None  # once it has been surveyed
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, job: Job, check_batch: bool = True) -> "Inputs":
        """Checks everything that can be checked without loading torch."""
        _check_workload(job)
        base, listing = read_base(job.base), read_space(job.space)
        if job.gpus and check_batch and not job.command:
            global_batch_of(job, base.config, job.gpus)
        model = pack_factory(job.model, job.batches, job.loss) if callable(job.model) else job.model
        if isinstance(model, Factory):
            return cls(job, {}, base.config, listing, base, model)
        return cls(job, read_model_config(model) if model else {}, base.config, listing, base)

    @property
    def model_name(self) -> str:
        if command := self.job.command:
            return next((word for word in command if word.endswith(".py")), "script")
        if self.factory:
            return self.factory.name
        return self.job.model if isinstance(self.job.model, str) else str(self.model["model_type"])

    @property
    def survey(self) -> Survey | None:
        return self.script.survey if self.script else None

    @property
    def lora(self) -> Lora | None:
        if self.survey:
            return self.survey.lora
        return Lora(rank=self.job.lora_rank, targets=self.job.lora_targets) if self.job.lora_rank else None

    @property
    def fixed_global_batch(self) -> int | None:
        """None where it follows the number of ranks."""
        return self.job.global_batch or base_config.stated(self.base, "train_batch_size")

    def changed(self, **changes: Any) -> "Inputs":
        """With other values for keys of the job, for asking what would be."""
        listing = read_space(changes["space"]) if "space" in changes else self.listing
        return replace(self, job=self.job.model_copy(update=changes), listing=listing)

    def identity(self) -> Config:
        """What makes two jobs the same job."""
        content: Config = {"model": self.model, "base": self.base, "space": self.listing}
        content["code"] = self.factory.digest if self.factory else self.job.command and scripts_digest(self.job.command)
        keys = self.job.model_dump(exclude=_NOT_IDENTITY | _BY_CONTENT)
        return dict(json.loads(json.dumps(keys | content, default=str)))

    def folder(self) -> Path:
        if self.job.out:
            return Path(self.job.out)
        digest = hashlib.sha256(json.dumps(self.identity(), sort_keys=True).encode()).hexdigest()
        return Path("runs") / f"{Path(self.model_name).name.removesuffix('.py')}-{digest[:8]}"

    def check_batch(self, gpus: int) -> None:
        global_batch_of(self.job, self.base, gpus)

    def space(self, setup: Setup) -> Space:
        return Space(setup, self.listing, self.job.baseline, self.job.set)

    def setup(self, facts: ModelFacts, hardware: Hardware, gpus: int, per_node: int | None = None) -> Setup:
        job, notes = self.job, self.base_file.warnings + self.notes
        precision = self._precision(hardware)
        base, assumed = base_config.filled(self.base, facts.hidden_size, precision)
        if assumed:
            values = ", ".join(f"{key}={value}" for key, value in assumed.items())
            notes.append(f'These were "auto" and now hold the Trainer\'s defaults. Put yours in: {values}.')
        global_batch = global_batch_of(job, self.base, gpus)
        if micro_batch := base_micro_batch(self.base, global_batch, gpus):
            base["train_micro_batch_size_per_gpu"] = micro_batch
        if not job.global_batch:
            notes.append(f"The global batch is {global_batch}. Give --global-batch for another.")
        card = job.gpu if job.gpu and job.gpu.name == hardware.name else card_of(hardware)
        return Setup(
            model_name=self.model_name,
            model=self.model,
            facts=facts,
            hardware=hardware,
            card=card.model_copy(update={"per_node": per_node or card.per_node}),
            gpus=gpus,
            seq_len=self._seq_len(facts, notes),
            global_batch=global_batch,
            precision=precision,
            memory_bytes=self._memory(hardware, gpus, notes),
            host_memory_bytes=job.host_memory or _usable(hardware.host_free_bytes),
            base=base,
            base_is_stock=job.base is None,
            nvme_path=job.nvme_path or _nvme_path(base),
            seed=job.seed,
            notes=notes,
            assumed_keys=self.survey.auto_keys if self.survey else list(assumed),
            optimizers=job.optimizers,
            lora=self.lora,
            generate=job.generate,
            factory=self.factory,
            script=self.script,
            absent_knobs=["attention"] * (not facts.attentions) + (self.survey.absent_knobs if self.survey else []),
        )

    def _precision(self, hardware: Hardware) -> Precision:
        precision = self.job.precision or base_config.stated_precision(self.base) or hardware.precisions[0]
        if precision not in hardware.precisions:
            raise BadInput(
                f"precision: {hardware.name} cannot train in {precision}. Give --precision {hardware.precisions[0]}."
            )
        return precision

    def _seq_len(self, facts: ModelFacts, notes: list[str]) -> int:
        most = facts.max_positions
        if facts.batch_length:
            if self.job.seq_len not in (None, facts.batch_length) and facts.batch_length > 1:
                raise BadInput(f"seq_len: batches gives {facts.batch_length} tokens a row. Leave seq_len out.")
            seq_len = self.job.seq_len or facts.batch_length
            notes += ["The batches hold no tokens, so a sample counts as one."] * (seq_len == 1)
            return seq_len
        if not self.job.seq_len:
            seq_len = min(DEFAULT_SEQ_LEN, most or DEFAULT_SEQ_LEN)
            notes.append(f"The sequence length is {seq_len}. Give --seq-len with your longest.")
            return seq_len
        if most and facts.positions_are_learned and self.job.seq_len > most:
            raise BadInput(
                f"seq_len: this model has no position past {most}. The nearest to {self.job.seq_len} is {most}."
            )
        if self.job.seq_len < 2 and not self.script:
            raise BadInput("seq_len: a language model needs two tokens to learn from. The nearest is 2.")
        return self.job.seq_len

    def _memory(self, hardware: Hardware, gpus: int, notes: list[str]) -> int | None:
        limit, free = self.job.memory, hardware.free_bytes
        if hardware.device == "cpu":
            return limit or _usable(free and free // gpus)
        if free is None:  # a card that is only assumed
            return limit or (self.job.gpu.memory if self.job.gpu else None)
        if limit and free and limit > free:
            notes.append(f"{hardware.name} has only {format_size(free)} free, so the limit is lower than --memory.")
            return _usable(free)
        return limit or _usable(free)


def _check_workload(job: Job) -> None:
    if job.command:
        read_command(job.command)
    elif job.model is None:
        raise BadInput("model: is missing. Give --model with a Hub id, or a folder with a config.json.")
    has_factory = callable(job.model) or isinstance(job.model, Factory)
    for keys, is_out_of_place, why in (
        (_OF_THE_SCRIPT, job.command, "a script brings its own. Leave it out, and set it in the script"),
        (_OF_A_MODEL, has_factory, "needs a Hugging Face model by its config. Do that inside your function"),
        (("batches", "loss"), not has_factory, "goes with a function as the model. Give one, or leave this out"),
        (("lora_targets",), not job.lora_rank, "has no adapters to place. Give --lora-rank too"),
    ):
        if is_out_of_place and (key := next((key for key in keys if getattr(job, key)), None)):
            raise BadInput(f"{key}: {why}.")


def _usable(free_bytes: int | None) -> int | None:
    return int(free_bytes * USABLE_SHARE) if free_bytes else None


def _nvme_path(base: Config) -> str | None:
    return next(filter(None, (get_key(base, f"zero_optimization.{name}.nvme_path") for name in OFFLOADS)), None)

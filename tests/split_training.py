"""Trains a model on forked CPU ranks, and beside it with plain torch, and tells how far the two came apart."""

import copy
import json
import os
import tempfile
import traceback
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from transformers.integrations import HfDeepSpeedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from autotune.spec.trial import Trial
from autotune.training import learning
from autotune.training.compat import ops
from autotune.training.engine import start_engine
from autotune.training.models.architecture import model_class_and_config
from autotune.training.patches.registry import patches_for, read_values
from autotune.training.portable.split_tensors import let_transformers_load_shards
from autotune.training.portable.whole_weights import whole_state_dict
from autotune.training.saving import gather_for_saving
from autotune.training.workloads.lora import with_adapters

UPDATES = 3
CLIPPING = 0.05  # below every norm, so that a wrong norm shows in the weights
# With so large an epsilon, Adam's step is in proportion to the gradient, and hides no wrong factor.
ADAM = {"lr": 1.0, "eps": 1.0, "weight_decay": 0.0}


def differences(trial, is_loaded=True):
    """Gives the largest relative differences from plain torch, and the knobs that the model was found to have."""
    return _on_ranks(trial, lambda trial, rank, folder: _compare(trial, rank, None if is_loaded else folder))


def through_the_trainer(trial):
    """Gives each group's last rate, and the weights that the Trainer saved otherwise than the ranks hold them."""
    return _on_ranks(trial, _train_and_save)


def _on_ranks(trial, work):
    trial = Trial.model_validate(trial)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [_fork_rank(trial, rank, Path(folder), work) for rank in range(trial.gpus)]
        for rank in ranks:
            os.waitpid(rank, 0)
        errors = sorted(Path(folder).glob("error*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        return json.loads(Path(folder, "result").read_text())


def _fork_rank(trial, rank, folder, work):
    process = os.fork()
    if process:
        return process
    try:
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(trial.gpus), LOCAL_SIZE=str(trial.gpus))
        ops.skip_shared_memory_op()
        dist.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=trial.gpus)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        result = work(trial, rank, folder)
        if rank == 0:
            (folder / "result").write_text(json.dumps(result))
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
    finally:
        os._exit(0)


def _compare(trial, rank, folder):
    plain = _build(trial)
    start = copy.deepcopy(plain.state_dict())
    config = trial.engine_config() | {"gradient_clipping": CLIPPING}
    model = _load_in_shards(plain, config, folder) if folder else _build(trial)
    torch.manual_seed(rank)  # as where a user has set no seed
    if rank and trial.lora:
        for parameter in model.parameters():
            parameter.data += parameter.requires_grad
    engine = start_engine(model, config, trial.knobs, optimizer_options=ADAM)
    updates = _samples(trial, plain.config.vocab_size)
    losses, norms = zip(*(_update_engine(engine, trial, samples) for samples in updates), strict=True)
    weights = whole_state_dict(engine)
    draws = [None] * trial.gpus
    dist.all_gather_object(draws, float(torch.rand(())))
    if rank:
        return None

    optimizer = torch.optim.AdamW([parameter for parameter in plain.parameters() if parameter.requires_grad], **ADAM)
    plain_losses, plain_norms = zip(*(_update_plainly(plain, optimizer, samples) for samples in updates), strict=True)
    assert min(plain_norms) > CLIPPING
    assert weights.keys() == start.keys(), weights.keys() ^ start.keys()
    moved = {name: (weight - start[name]).norm() for name, weight in plain.state_dict().items()}
    least = max(moved.values()) / 100  # rounding is all that some weights move by
    apart = {name: (weights[name] - weight).norm() for name, weight in plain.state_dict().items()}
    return {
        "loss": _relative(losses, plain_losses),
        "norm": _relative(norms, plain_norms),
        "weights": max(float(apart[name] / max(moved[name], least)) for name in start),
        "knobs": read_values(engine.module),
        "random_streams": len(set(draws)),
    }


def _train_and_save(trial, rank, folder):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # which Accelerate asks for, although the ranks have met

    arguments = transformers.TrainingArguments(
        folder / "out",
        deepspeed=trial.engine_config() | {"gradient_clipping": "auto"},
        per_device_train_batch_size=trial.micro_batch,
        gradient_accumulation_steps=trial.accumulation,
        learning_rate=0.1,
        warmup_steps=4,
        max_steps=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    model = _build(trial)
    for patch in patches_for(trial.knobs):
        patch.apply(model, trial.knobs)
    rows = [{"input_ids": tokens[0], "labels": labels[0]} for tokens, labels in _samples(trial, 100)[0]]
    trainer = transformers.Trainer(model, arguments, train_dataset=2 * rows)
    trainer.train()
    trainer.save_model()
    engine = trainer.model_wrapped
    weights = whole_state_dict(engine)
    dist.barrier()
    if rank:
        return None
    unset_hf_deepspeed_config()  # or rank 0 alone would load it in shards
    saved = type(model).from_pretrained(arguments.output_dir).state_dict()
    return {
        "rates": [group["lr"] for group in engine.optimizer.param_groups],
        "saved_wrongly": [name for name in saved if not torch.equal(saved[name], weights[name])],
        "knobs": read_values(engine.module),
    }


def _build(trial):
    model_class, config = model_class_and_config(trial.model)
    learning.switch_off_randomness(config)
    model = with_adapters(model_class._from_config(config), trial.lora)
    learning.seed_by_name(model)
    return model.train()


def _load_in_shards(plain, config, folder):
    plain.save_pretrained(folder)
    dist.barrier()  # rank 0 alone writes
    sharding = HfDeepSpeedConfig(config)
    let_transformers_load_shards()
    model = type(plain).from_pretrained(folder)
    del sharding
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return model.train()


def _samples(trial, vocabulary):
    """Gives each update's samples, of which each has another number of labels."""
    generator = torch.Generator().manual_seed(0)
    count = trial.dims.global_batch(trial.micro_batch, trial.accumulation)
    tokens = torch.randint(3, vocabulary, (UPDATES, count, 1, trial.seq_len), generator=generator)
    prompts = torch.randint(trial.seq_len - 2, (UPDATES, count, 1, 1), generator=generator)
    labels = tokens.masked_fill(torch.arange(trial.seq_len) < prompts, -100)
    return [list(zip(*update, strict=True)) for update in zip(tokens, labels, strict=True)]


def _weighted_loss(model, sample, samples):
    tokens, labels = sample
    share = (labels[:, 1:] != -100).sum() / sum((labels[:, 1:] != -100).sum() for _, labels in samples)
    return share * model(input_ids=tokens, labels=labels).loss


def _update_engine(engine, trial, samples):
    dims = trial.dims
    total = torch.zeros(())
    for sample in samples[engine.global_rank // dims.replica :: dims.data]:
        loss = _weighted_loss(engine, sample, samples)
        engine.backward(loss * len(samples))  # which DeepSpeed averages over
        engine.step()
        total += loss.detach()
    gather_for_saving(engine)  # which must leave the training as it is
    dist.all_reduce(total)
    return float(total / dims.replica), float(engine.get_global_grad_norm())


def _update_plainly(model, optimizer, samples):
    optimizer.zero_grad()
    loss = sum(_weighted_loss(model, sample, samples) for sample in samples)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
    optimizer.step()
    return float(loss.detach()), float(norm)


def _relative(values, references):
    return max(abs(value / reference - 1) for value, reference in zip(values, references, strict=True))

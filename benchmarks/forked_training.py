"""Trains small models for three updates as a user's loop would, and prints their losses and gradient norms.

Usage: python benchmarks/forked_training.py CASES, a JSON list of what `case` gives. `same_training.py` and the tests
call it. The ranks of every case are forked from this process, which has imported the libraries once.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

UPDATES = 3
ROWS_IN_AN_UPDATE = 8
LENGTH = 27  # which no number of ranks divides
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 512,
}
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
# With so large an epsilon, Adam's update follows the gradient's size, so the later losses show a wrong one too.
BASE = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.2, "eps": 0.1, "weight_decay": 0.0}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 0},
    "gradient_clipping": 0.5,
}


def case(knobs, ranks=2, model=LLAMA, rows="padded", reads_logits=False, **job):
    """Describes one training. `rows` are "padded", "left-padded" or "packed", and `job` has more keys of a job."""
    return {"knobs": knobs, "ranks": ranks, "model": model, "rows": rows, "reads_logits": reads_logits, "job": job}


def plain(of):
    """Gives the same training with none of the knobs."""
    return of | {"knobs": {}}


def train_all(cases):
    """Gives, for each case, its losses and norms, or its error."""
    command = [sys.executable, __file__, json.dumps(cases)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def against_plain(cases):
    """Gives, for each case, its result and that of the plain training, which is made once for cases that share it."""
    distinct = list({json.dumps(each): each for each in [*map(plain, cases), *cases]}.values())
    results = train_all(distinct)
    return [(results[distinct.index(each)], results[distinct.index(plain(each))]) for each in cases]


def distance(result, reference, name):
    """Gives the largest relative difference in "losses" or "norms"."""
    return max(abs(ours / theirs - 1) for ours, theirs in zip(result[name], reference[name], strict=True))


def _rows(kind, vocabulary):
    """Gives every sample of the training. They differ in their length and in how many of their labels count."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(LENGTH)
    for _ in range(UPDATES * ROWS_IN_AN_UPDATE):
        tokens = torch.randint(vocabulary, (LENGTH,), generator=generator)
        prompt, length = sorted(torch.randperm(LENGTH - 2, generator=generator)[:2].add(2).tolist())
        if kind == "packed":
            own_positions = torch.where(positions < length, positions, positions - length)
            labels = tokens.masked_fill((positions < prompt) | (own_positions == 0), -100)
            yield {"input_ids": tokens, "labels": labels, "position_ids": own_positions}
            continue
        row = {
            "input_ids": tokens,
            "labels": tokens.masked_fill((positions < prompt) | (positions >= length), -100),
            "attention_mask": (positions < length).long(),
        }
        shift = LENGTH - length if kind == "left-padded" else 0
        yield {name: values.roll(shift) for name, values in row.items()}


def _start(given):
    """Builds the model, the config and the engine as the product does."""
    job = {"seq_len": LENGTH, "global_batch": ROWS_IN_AN_UPDATE, "precision": "fp32", "base": BASE} | given["job"]
    job |= {"model": given["model"], "gpus": given["ranks"], "baseline": given["knobs"], "space": {"knobs": {}}}
    inputs = Inputs.read(read_job(None, job))
    model_class, config = model_class_and_config(inputs.model)
    torch.manual_seed(0)
    model = with_adapters(model_class._from_config(config), inputs.lora)
    learning.seed_by_name(model)  # which also gives the adapters something to learn from
    space = inputs.space(inputs.setup(facts_of(model), HARDWARE, given["ranks"]))
    reason = space.why_not(space.baseline)
    if reason:
        raise BadInput(reason)
    ds_config = build_config(space.setup, space.baseline)
    engine = start_user_engine(model, ds_config, space.baseline, given["ranks"], None, {})
    return engine, space.setup.dims_of(space.baseline)


def _train(given):
    engine, dims = _start(given)
    rows = list(_rows(given["rows"], given["model"]["vocab_size"]))
    own_rows = rows[dist.get_rank() :: dims.ranks]
    loader = torch.utils.data.DataLoader(own_rows, batch_size=engine.train_micro_batch_size_per_gpu())
    batches = iter(share_batches(loader, dims.replica))
    accumulation = engine.gradient_accumulation_steps()
    losses, norms = [], []
    for update in range(UPDATES):
        in_update = rows[update * ROWS_IN_AN_UPDATE :][:ROWS_IN_AN_UPDATE]
        tokens = sum(int(row["labels"][1:].ne(-100).sum()) for row in in_update)
        total = torch.zeros(())
        for _ in range(accumulation):
            # DeepSpeed takes the mean over the micro steps and the replicas.
            output = engine(**next(batches), num_items_in_batch=tokens / (accumulation * dims.data))
            loss = output.loss
            if given["reads_logits"]:
                loss = loss + 0.1 * output.logits[:, -1].square().mean()
            engine.backward(loss)
            total += loss.detach() / (accumulation * dims.ranks)
            engine.step()
        dist.all_reduce(total)
        losses.append(float(total))
        norms.append(float(engine.get_global_grad_norm()))
    return {"losses": losses, "norms": norms}


def _run_rank(given, rank, folder):
    ranks = str(given["ranks"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_SIZE=ranks)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=given["ranks"])
        result = _train(given)
        dist.barrier()
    except BadInput as error:
        result = {"error": f"invalid: {error}"}
    except Exception:
        result = {"error": traceback.format_exc()}
    Path(folder, f"{rank}.part").write_text(json.dumps(result))
    Path(folder, f"{rank}.part").rename(Path(folder, "result"))
    os._exit(0)


def _run(given, patience=180):
    """Gives the result of the rank that ends first. All have the same one, unless that rank failed."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_run_rank, args=(given, rank, folder)) for rank in range(given["ranks"])]
        for rank in ranks:
            rank.start()
        multiprocessing.connection.wait([rank.sentinel for rank in ranks], patience)
        for rank in ranks:
            rank.kill()
            rank.join()
        result = Path(folder, "result")
        return json.loads(result.read_text()) if result.exists() else {"error": "the ranks hung or died"}


if __name__ == "__main__":
    import logging

    import torch
    import torch.distributed as dist

    from autotune.inputs.inputs import Inputs
    from autotune.inputs.job import read_job
    from autotune.knobs.build import build_config
    from autotune.spec.errors import BadInput
    from autotune.training import learning, preload  # noqa: F401
    from autotune.training.model_facts import facts_of
    from autotune.training.models.architecture import model_class_and_config
    from autotune.training.portable.replicas import share_batches
    from autotune.training.probes.hardware import describe_hardware
    from autotune.training.user_engine import start_user_engine
    from autotune.training.workloads.lora import with_adapters

    logging.disable(logging.WARNING)
    HARDWARE = describe_hardware(None)
    all_cases = json.loads(sys.argv[1])
    for each in all_cases:  # so that no rank has to import them
        model_class_and_config(each["model"])
        if each["job"].get("lora_rank"):
            import peft  # noqa: F401
    print(json.dumps([_run(each) for each in all_cases]))

"""Trains on real CPU ranks, really saves, and measures the peak of the save. It shares no code with the dry save."""

import os
import tempfile

from in_worker import ANY_FUNCTION

from autotune.knobs.build import build_trial
from autotune.spec.trial import Trial

UPDATES = 2


def real_save(workers, space, by="trainer"):
    """Gives each rank's peak while the baseline is saved, and the names of the files that were written."""
    trial = build_trial(space.setup, space.baseline)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            workers.start(
                ANY_FUNCTION,
                [f"{__name__}:run_rank", trial.model_dump(mode="json"), by, folder],
                environment=_variables_of(rank, trial.gpus),
            )
            for rank in range(trial.gpus)
        ]
        try:
            peaks = [rank.answer() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        return peaks, {name for _, _, names in os.walk(folder) for name in names}


def _variables_of(rank, ranks):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {name: str(number) for name, number in numbers.items()} | {"GLOO_SOCKET_IFNAME": "lo"}


def run_rank(stored_trial, by, folder):
    from autotune.training.devices.cpu import CpuDevice
    from autotune.training.rank import _join_ranks
    from autotune.training.workloads.hugging_face import HuggingFaceWorkload

    trial = Trial.model_validate(stored_trial)
    device = CpuDevice(None)
    _join_ranks(device, f"file://{folder}/meeting")
    device.start()
    save = {"trainer": _with_the_trainer, "deepspeed": _with_deepspeed}[by]
    return save(trial, HuggingFaceWorkload(trial, device), device, f"{folder}/saved")


def _with_deepspeed(trial, workload, device, folder):
    from autotune.training.engine import start_engine

    config = trial.engine_config()
    engine = start_engine(workload.build_model(config), config, trial.knobs)
    batches = workload.batches(engine.module, seed=0)
    for _ in range(UPDATES * engine.gradient_accumulation_steps()):
        engine.backward(workload.loss(engine, next(batches)))
        engine.step()
    device.take_peak()
    engine.save_16bit_model(folder)
    engine.save_checkpoint(folder)
    return device.take_peak()


def _with_the_trainer(trial, workload, device, folder):
    import torch
    from transformers import Trainer, TrainingArguments

    peaks = []

    class MeasuredTrainer(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            device.take_peak()
            super()._save_checkpoint(*args, **kwargs)
            peaks.append(device.take_peak())

    config = trial.engine_config()
    arguments = TrainingArguments(
        folder,
        deepspeed=config,
        use_cpu=True,
        bf16=trial.precision == "bf16",
        optim=trial.knobs["optimizer"],
        per_device_train_batch_size=trial.micro_batch,
        gradient_accumulation_steps=trial.accumulation_run,
        max_steps=UPDATES,
        save_steps=UPDATES,
        report_to=[],
        disable_tqdm=True,
    )
    model = workload.build_model(config)
    model.config.use_cache = False
    tokens = torch.zeros(trial.seq_len, dtype=torch.long)
    MeasuredTrainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64).train()
    return max(peaks)

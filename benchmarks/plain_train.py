"""Trains a run's answer with plain DeepSpeed, using nothing of ours, and prints each rank's peak.

torchrun --nproc_per_node 2 plain_train.py RUN_DIR MODEL SEQ_LEN
"""

import json
import os
import sys
import weakref
from pathlib import Path

import deepspeed
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import HfDeepSpeedConfig


class CpuPeak(TorchDispatchMode):
    """Stands in for `torch.cuda.max_memory_allocated` where there is no GPU."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(list(self.live.values())))
        return result


def main():
    run, name, seq_len = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    config = json.loads((run / "ds_config.json").read_text())
    knobs = json.loads((run / "result.json").read_text())["best"]["knobs"]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    dtype = torch.bfloat16 if config.get("bf16", {}).get("enabled") else torch.float32
    with CpuPeak() as meter:
        _keeps_zero_init_on = HfDeepSpeedConfig(config)
        model_config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(
            model_config, attn_implementation=knobs["attention"], dtype=dtype
        ).train()
        if knobs["checkpointing"]:
            model.activation_checkpointing_enable(every_n_layers=int(knobs["checkpointing"]))
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        tokens = torch.randint(model_config.vocab_size, (engine.train_micro_batch_size_per_gpu(), seq_len))
        tokens, losses = tokens.to(engine.device), []
        while engine.global_steps < 4:
            loss = engine(input_ids=tokens, labels=tokens).loss
            losses.append(loss.item())
            engine.backward(loss)
            engine.step()
            del loss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else meter.peak
    Path(f"plain{engine.global_rank}.json").write_text(json.dumps({"peak_bytes": peak, "losses": losses}))
    torch.distributed.barrier()
    os._exit(0)


if __name__ == "__main__":
    main()

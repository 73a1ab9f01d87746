"""An ordinary training script, for DeepSpeed's own autotuner to launch."""

import argparse
import importlib
import json

import deepspeed
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", type=json.loads)
parser.add_argument("--seq-len", type=int)
parser.add_argument("--precision", choices=["bf16", "fp32"])
parser.add_argument("--local_rank")
parser.add_argument("--deepspeed_config")
arguments = parser.parse_args()

# As in our own trials, so that no op build counts against it.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
config = transformers.AutoConfig.for_model(**arguments.model, use_cache=False)
dtype = torch.bfloat16 if arguments.precision == "bf16" else torch.float32
model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=arguments.deepspeed_config)
while engine.global_steps < 20:  # the autotuner ends it earlier
    tokens = torch.randint(config.vocab_size, (engine.train_micro_batch_size_per_gpu(), arguments.seq_len))
    tokens = tokens.to(engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()

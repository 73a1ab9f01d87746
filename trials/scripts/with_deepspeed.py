"""A plain DeepSpeed script, with a model of its own that classifies vectors. In this folder:

autotune run -- deepspeed --num_gpus 2 with_deepspeed.py --deepspeed_config plain_ds_config.json
"""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
arguments = deepspeed.add_config_arguments(parser).parse_args()

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(4096, 128), torch.randint(10, (4096,)))
model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))
engine, _, loader, _ = deepspeed.initialize(arguments, model, model_parameters=model.parameters(), training_data=data)
for step, (vectors, labels) in enumerate(loader):
    engine.backward(nn.functional.cross_entropy(engine(vectors.to(engine.device)), labels.to(engine.device)))
    engine.step()
    if step % 64 == 0:
        engine.save_checkpoint("model")

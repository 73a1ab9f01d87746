"""The first imports of the ranks' fork server. They remain where DeepSpeed starts CUDA as it loads."""

import importlib

for _module in ("numpy", "torch", "torch.distributed", "torch._dynamo"):  # every optimizer imports the last
    importlib.import_module(_module)

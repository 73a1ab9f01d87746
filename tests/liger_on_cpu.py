"""Runs the Liger knobs without a GPU, in a process of its own, because Liger's patches cannot be undone.

Where Liger is installed, Triton's interpreter runs its real kernels. The last line printed is the result, as JSON.

    liger_on_cpu.py train CASES     as benchmarks/forked_training.py; without Liger, torch stands in for its loss
    liger_on_cpu.py compare TYPES   each type of model as it is, with Liger, and with the dry run's stand-ins
"""

import gc
import importlib.util
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")

import torch

from autotune.knobs.families import liger as knobs
from autotune.training.portable import liger_loss

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 512,
    "pad_token_id": 0,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def summed_loss_by_torch(rows, weight, targets, bias, cap):
    logits = torch.nn.functional.linear(rows, weight, bias)
    return torch.nn.functional.cross_entropy(
        torch.tanh(logits / cap) * cap if cap else logits, targets, reduction="sum"
    )


def import_liger():
    """Triton's interpreter lacks two functions of CUDA's library, and gives a kernel its floats as Python's."""
    import numpy
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def for_a_kernel(argument):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(numpy.array([argument], numpy.float32), tl.float32), tl.float32)

    def launch(*args, **kwargs):
        run(*args, **kwargs)
        gc.collect(1)  # it leaves the kernel's tensors in a cycle

    run, interpreter.GridExecutor.__call__ = interpreter.GridExecutor.__call__, launch
    convert, interpreter._implicit_cvt = interpreter._implicit_cvt, for_a_kernel
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    importlib.import_module("liger_kernel.transformers.monkey_patch")


def train(cases):
    knobs.why_not_liger = lambda *_: None  # which would ask for a GPU
    if importlib.util.find_spec("liger_kernel"):
        import_liger()
    else:
        liger_loss.summed_liger_loss = summed_loss_by_torch
    sys.argv[1:] = [cases]
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/forked_training.py"), run_name="__main__")


def one_step(model_type, kind):
    """Gives the loss and the gradient's norm, what Liger has patched, and the memory that the layers take."""
    from autotune.dryrun import liger, liger_kernels
    from autotune.training.compat.liger import runs_ligers_forward
    from autotune.training.devices.meter import Meter
    from autotune.training.models.architecture import model_class_and_config
    from autotune.training.patches.registry import PATCHES

    model_class, config = model_class_and_config(SMALL | {"model_type": model_type})
    torch.manual_seed(0)
    model = model_class._from_config(config).train()
    tokens = torch.randint(SMALL["vocab_size"], (1, 6))  # the interpreter takes one row at a time
    if kind == "stand_ins":
        liger.replace_liger(SimpleNamespace(operations=0, traffic=lambda *_: None))
        liger_kernels._MULTIPROCESSORS = 1  # as Liger counts on a CPU
    if kind != "stock":
        PATCHES["liger_layers"].apply(model, {"liger_layers": True})
    model.requires_grad_(False)  # or the weights' gradients would hide all else
    embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
    with Meter(None) as meter:
        for tensor in (embedded, *model.parameters()):  # which it would otherwise see only where a kernel takes them
            meter.track(tensor)
        hidden = model.base_model(inputs_embeds=embedded).last_hidden_state
        meter.take_peak()
        kept = meter.now
        hidden.sum().backward()
        peak = meter.take_peak()
    model.requires_grad_()
    if kind != "stock" and not PATCHES["loss_kernel"].refusals(model).get("loss_kernel=liger"):
        PATCHES["loss_kernel"].apply(model, {"loss_kernel": "liger"})
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    rotation = getattr(sys.modules[model_class.__module__], "apply_rotary_pos_emb", None)
    return {
        "loss": float(loss.detach()),
        "norm": float(torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()),
        "patched": [name for name, module in model.named_modules() if runs_ligers_forward(module)],
        "rotates": "liger" in getattr(rotation, "__module__", ""),
        "kept_bytes": kept,
        "peak_bytes": peak,
    }


def compare(model_types):
    import_liger()
    importlib.import_module("autotune.training.preload")  # so that no fork has to

    gc.disable()  # so that every cycle is still young when a launch ends
    results = {}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for model_type in json.loads(model_types):
            kinds = ("stock", "liger", "stand_ins")
            results[model_type] = {kind: pool.apply(one_step, (model_type, kind)) for kind in kinds}
    print(json.dumps(results))


if __name__ == "__main__":
    {"train": train, "compare": compare}[sys.argv[1]](sys.argv[2])

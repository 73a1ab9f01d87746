"""Lets a user's own training run on CPU ranks, and has each rank say what its engine trained with.

Python runs this as it starts, where this folder is on the PYTHONPATH. It changes no setting of the training.
"""

import atexit
import importlib.util
import json
import os
from pathlib import Path


def borrow_the_product():
    spec = importlib.util.spec_from_file_location("boot", Path(__file__).parents[2] / "autotune/worker/boot.py")
    boot = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(boot)
    boot.borrow()


def mend_deepspeed_for_a_cpu(_):
    from autotune.training.compat import gloo, ops

    ops.skip_shared_memory_op()  # which takes minutes to build
    gloo.mend_gathering()


def on_gloo(start, _, args, kwargs):
    """With one rank, Axolotl asks for NCCL whatever the machine has."""
    return start(*args, **kwargs | {"dist_backend": "gloo"} if "dist_backend" in kwargs else kwargs)


def watch_engine(init, engine, args, kwargs):
    init(*args, **kwargs)
    if not hasattr(engine.optimizer, "param_groups"):  # a reference model's
        return
    losses = []
    backward = engine.backward

    def note_loss(loss, *args, **kwargs):
        losses.append(float(loss.detach()))
        return backward(loss, *args, **kwargs)

    engine.backward = note_loss
    atexit.register(report, engine, losses)


def report(engine, losses):
    adapters = getattr(engine.module, "peft_config", {}).get("default")
    found = {
        "zero_stage": int(engine.zero_optimization_stage()),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        "global_batch": engine.train_batch_size(),
        "checkpointing": any(getattr(module, "gradient_checkpointing", False) for module in engine.module.modules()),
        "lora_alpha": getattr(adapters, "lora_alpha", None),
        "updates": engine.global_steps,
        "losses": losses,
    }
    Path(os.environ["ENGINE_REPORTS"], f"rank{engine.global_rank}.json").write_text(json.dumps(found))


if "LOCAL_RANK" in os.environ:
    borrow_the_product()
    import wrapt

    from autotune.training.compat.patching import wrap

    wrapt.register_post_import_hook(mend_deepspeed_for_a_cpu, "deepspeed")
    wrap("deepspeed.comm", "init_distributed", on_gloo)
    wrap("deepspeed.runtime.engine", "DeepSpeedEngine.__init__", watch_engine)

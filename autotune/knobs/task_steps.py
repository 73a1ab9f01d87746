"""What the user's training must have in common with the job that was tuned, although no knob sets it."""

from autotune.spec.setup import Setup
from autotune.spec.task import Task

_FORMATS = {
    "4bit": "bitsandbytes' 4-bit NF4, with double quantization and the training's dtype as bnb_4bit_quant_storage",
    "8bit": "bitsandbytes' 8 bits",
}
_DEQUANTIZING_CONFIGS = {
    "fp8": "FineGrainedFP8Config(dequantize=True)",
    "mxfp4": "Mxfp4Config(dequantize=True)",
    "compressed-tensors": "CompressedTensorsConfig(run_compressed=False)",  # which older versions know too
}


def task_of_setup(setup: Setup) -> Task:
    """Gives what the job itself asked for. A script and a factory bring their own, which the user has already."""
    return Task() if setup.script or setup.factory else setup.task or Task()


def dequantizing_config(setup: Setup) -> str | None:
    """Gives the code of the `quantization_config` that loads the job's checkpoint dequantized, if it was tuned so."""
    return None if setup.script or setup.factory else _DEQUANTIZING_CONFIGS.get(setup.modelled.dequantized_from)


def task_steps(setup: Setup) -> list[str]:
    """Gives a step for each way in which the job is more than plain training of the whole model."""
    task = task_of_setup(setup)
    steps = []
    if task.objective == "dpo":
        reference = "the adapters switched off" if setup.lora else "a frozen copy of the model"
        steps.append(f"objective: train with DPO, with {reference} as the reference. A sample is a pair of answers")
    if task.quantize:
        steps.append(f"quantize: load the weights in {_FORMATS[task.quantize]}")
    if config := dequantizing_config(setup):
        steps.append(f"quantization_config: load the weights dequantized, with {config}")
    if task.freeze:
        steps.append(f"freeze: keep {', '.join(task.freeze)} from training, and without adapters")
    if task.images is not None:
        steps.append(f"images: keep to {task.images} in a sample")
    if task.image_size:
        width, height = task.image_size
        steps.append(f"image_size: keep images within {width}x{height} pixels")
    if task.code:
        steps.append("trust_remote_code: load the model with its own code")
    return steps

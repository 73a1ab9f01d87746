"""The export for PyTorch Lightning."""

from pathlib import Path

from autotune.export import tuned_module as module
from autotune.export.bundle import CONFIG_FILE, Bundle, as_json, code, shell, stand_ins
from autotune.export.winner import Winner
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY

# With "mixed", Lightning leaves the casting to DeepSpeed, as the trials did. With "true" it casts buffers too.
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}


def bundle(winner: Winner, folder: Path) -> Bundle:
    """Gives the config, and a `tuned.py` with the options for Lightning's Trainer."""
    config = winner.config()
    del config[ACCUMULATION_KEY]  # Lightning refuses it, and writes its own
    options = {
        "devices": winner.setup.ranks_per_node,
        "num_nodes": winner.nodes,
        "precision": _PRECISIONS[winner.setup.precision],
        "accumulate_grad_batches": winner.accumulation,
    }
    cautions = [f"Lightning ignores gradient_clip_val here: gradient_clipping in {CONFIG_FILE} holds."]
    if winner.has_optimizer_block:
        cautions.append(f"Lightning never calls configure_optimizers here: put any schedule in {CONFIG_FILE}.")
    if winner.setup.on_cpu:
        cautions.append("Lightning's DeepSpeedStrategy runs only on CUDA, and this was tuned on CPU ranks.")
    return Bundle(
        files={
            CONFIG_FILE: as_json(config),
            module.MODULE_FILE: module.module_text(winner, "lightning", trainer_options=options),
        },
        steps=[
            "In your LightningModule:",
            *code(
                "def configure_model(self):",
                '    if not hasattr(self, "model"):',
                f"        {module.loading_line(winner, 'self.model')}",
                "def configure_optimizers(self):",
                f"    return {_optimizer_expression(winner)}",
            ),
            "In your script:",
            *code(
                "import tuned",
                "trainer = Trainer(strategy=DeepSpeedStrategy(config=tuned.CONFIG_PATH), **tuned.TRAINER_OPTIONS)",
                "loader = DataLoader(..., batch_size=tuned.MICRO_BATCH)",
            ),
        ],
        command=shell(winner.best.environment, ["python", "train.py"], folder),
        cautions=stand_ins(winner) + cautions + module.cautions(winner),
    )


def _optimizer_expression(winner: Winner) -> str:
    if winner.has_optimizer_block:
        return "None  # DeepSpeed makes it from the config"
    if winner.client_optimizer:
        return module.optimizer_call(winner, "self.model")
    return "YOUR_OPTIMIZER"

"""For a script that calls `deepspeed.initialize`."""

from pathlib import Path

from autotune.report.export import tuned_module as module
from autotune.report.export.bundle import CONFIG_FILE, Bundle, as_json, code, shell, stand_ins, torchrun_options
from autotune.report.export.winner import Winner


def bundle(winner: Winner, folder: Path) -> Bundle:
    initialize = module.function(
        "initialize(model, optimizer=None, groups=None, **options)",
        "The engine. `options`, such as lr_scheduler, go to deepspeed.initialize.",
        "import deepspeed\n",
        "parameters = groups or [p for p in model.parameters() if p.requires_grad]",
        "engine, *_ = deepspeed.initialize(",
        "    model=model, optimizer=optimizer, model_parameters=parameters, config=CONFIG, **options",
        ")",
        *["engine.compile()"] * winner.compiles,
        "return engine",
    )
    parts = module.load_model(winner, True), module.prepare_model(winner), module.make_optimizer(winner), initialize
    optimizer = module.optimizer_call(winner) if winner.client_optimizer else "YOUR_OPTIMIZER"
    return Bundle(
        files={CONFIG_FILE: as_json(winner.config()), module.MODULE_FILE: module.module_text(winner, *parts)},
        steps=[
            "In your script:",
            *code(
                "import tuned",
                module.loading_line(winner),
                f"engine = tuned.initialize(model{'' if winner.has_optimizer_block else f', {optimizer}'})",
                "loader = DataLoader(..., batch_size=tuned.MICRO_BATCH)",
            ),
            "Call engine.backward(loss) and engine.step() for every batch: the engine does the accumulation.",
        ],
        command=shell(winner.best.environment, ["torchrun", *torchrun_options(winner), "train.py"], folder),
        cautions=stand_ins(winner),
    )

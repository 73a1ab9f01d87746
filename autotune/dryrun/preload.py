"""Imported by the dry runs' fork server, so that the processes it starts find the slow imports done."""

import importlib

from autotune.training.compat.trainer_saving import load_the_files_layouts

for _module in ("autotune.training.preload", "autotune.dryrun.rank", "torch._refs", "torch._meta_registrations"):
    importlib.import_module(_module)
load_the_files_layouts()

"""A candidate run on shapes alone."""

import autotune.training  # noqa: F401 (it prepares the import of DeepSpeed)

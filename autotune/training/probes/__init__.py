"""Looks once at a model, a config, a command or the machine, and reports plain data."""

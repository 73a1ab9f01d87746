"""The folders of runs, plans and sweeps. They give plain data."""

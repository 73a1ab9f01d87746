"""Dry runs of the user's own script. It is started once, and each dry run is a fork of it."""

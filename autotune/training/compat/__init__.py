"""Patches of other libraries, and the helper that they all go through."""

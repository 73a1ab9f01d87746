"""Reads the user's own training command."""

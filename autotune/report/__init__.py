"""Showing a result to people."""

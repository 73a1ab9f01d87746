"""Choosing which candidate to try next."""

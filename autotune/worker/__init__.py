"""Starts processes in the training environment, and carries typed calls to them."""

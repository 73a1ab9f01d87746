"""Runs inside the Python processes of a user's command, and stops the one that comes to train."""

"""Runs the user's own script as a trial: puts the candidate in, measures, and keeps its writes away."""

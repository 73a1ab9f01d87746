"""Turns the user's files and options into a job."""

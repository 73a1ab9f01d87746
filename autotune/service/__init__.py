"""Unattended work: sweeps, schedules, and the HTTP service with its queue."""

"""Measures and limits a rank's memory and time, on each kind of device."""

"""A run's answer, as the settings of a training framework."""

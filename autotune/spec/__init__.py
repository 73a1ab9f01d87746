"""Plain data and its validation: jobs, knobs, spaces, configs and records."""

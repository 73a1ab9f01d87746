"""The plain data that the tuner and the workers share, and the errors."""

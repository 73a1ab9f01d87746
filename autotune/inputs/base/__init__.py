"""Reads the user's DeepSpeed or Accelerate config."""

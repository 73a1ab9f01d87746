"""Reads JSON, Hjson and YAML as people write them, and remembers where each key stands."""

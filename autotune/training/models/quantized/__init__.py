"""Builds models whose frozen weights have fewer bits. No file here imports transformers or bitsandbytes at its top."""

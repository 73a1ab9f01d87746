"""Builds a Hugging Face model from its config, and makes batches for it.

A script must be the first to import transformers, so `modelled.py` and all that it imports must not do so at their top.
"""

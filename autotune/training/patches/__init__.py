"""The knobs that are set outside the config. Each file lists its own in `PATCHES`, and the registry finds them.

No file here may import transformers at its top, because a user's script must be the first to do that.
"""

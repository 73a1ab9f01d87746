"""The one place that turns a user's bytes into text."""

import json
import logging

from bs4 import UnicodeDammit

# It warns of lost characters for an empty file, which has an error of its own.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def to_text(raw: bytes) -> str:
    """Decodes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark, and Windows-1252.

    The first encoding that fits is taken, because guessing by statistics misreads short files. Mac Roman fits any
    bytes, so a comment in some other encoding does no harm.
    """
    encodings = [json.detect_encoding(raw), "windows-1252", "mac-roman"]
    return UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""

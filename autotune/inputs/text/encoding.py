"""The one place that turns a user's bytes into text."""

import contextlib
import json


def to_text(raw: bytes) -> str:
    """Decodes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark, and Windows-1252.

    The first encoding that fits is taken, because a library that guesses by statistics misreads short files. Mac Roman
    fits any bytes, so a comment in some other encoding does no harm.
    """
    for encoding in (json.detect_encoding(raw), "windows-1252"):
        with contextlib.suppress(UnicodeDecodeError):
            return raw.decode(encoding)
    return raw.decode("mac-roman")

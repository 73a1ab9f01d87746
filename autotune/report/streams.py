"""Standard output and error that outlive their terminal or pipe, so that no work ends for lack of a reader."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import IO, Any, TextIO, cast

# What a write gives on a closed pipe, a closed terminal, a closed socket and a closed descriptor.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET, errno.EBADF)
_STANDARD_DESCRIPTORS = (0, 1, 2)


class _LastingStream:
    """This stands in for a stream, and drops what is written once the stream's reader has gone."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = stream

    def write(self, text: str | bytes) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @property
    def buffer(self) -> "_LastingStream":
        """The stream of bytes underneath, to which Click writes where the encoding is ASCII."""
        return _LastingStream(cast(TextIO, self._stream).buffer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_HAS_GONE:
                raise
            # Python flushes the stream once more as it exits, and a failure then would change the exit status.
            _point_at_null_device(self._stream.fileno())


def lasting(stream: TextIO) -> TextIO:
    """Gives a stream that writes to this one for as long as that has a reader."""
    return cast(TextIO, _LastingStream(stream))


def make_standard_streams_last() -> None:
    """Lets the whole process outlive its terminal or pipe, and work with streams that were closed from the start."""
    for descriptor in _STANDARD_DESCRIPTORS:
        try:
            os.fstat(descriptor)
        except OSError:  # the next file to be opened would take its number, and receive what is printed
            _point_at_null_device(descriptor)
    sys.stdout = lasting(sys.stdout or os.fdopen(1, "w", closefd=False))
    sys.stderr = lasting(sys.stderr or os.fdopen(2, "w", closefd=False))


def _point_at_null_device(descriptor: int) -> None:
    null_device = os.open(os.devnull, os.O_RDWR)
    if null_device != descriptor:
        os.dup2(null_device, descriptor)
        os.close(null_device)
    os.set_inheritable(descriptor, True)

"""Finds one command in the text of a shell script, and changes its words in place."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from autotune.inputs.command.words import ASSIGNMENT

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\[^\r\n]|\$\((?:[^()]|\([^()]*\))*\)|[^\s;&|<>()'"\\])+"""
_CONTINUATION = r"\\\r?\n"
_COMMENT = r"(?<!\S)#[^\n]*"
_REDIRECTION = rf"(?:\d|&)?[<>]+&? *(?:{_WORD})?"
_TOKEN = re.compile(rf"{_CONTINUATION}|{_COMMENT}|{_REDIRECTION}|(?P<word>{_WORD})|(?P<separator>[;&|()\n])", re.DOTALL)
_ONLY_PRINT = ("echo", "printf")
_BEFORE_A_COMMAND = ("if", "then", "else", "do", "time", "{", "!")
_MIN_WORDS_IN_COMMON = 2


@dataclass
class _Word:
    """One word, with the white space and whatever else stands between it and the word before."""

    gap: str
    written: str

    @property
    def value(self) -> str:
        """The word without its quotes. Variables stay as they are."""
        return "".join(shlex.split(self.written))


class ShellLine:
    """One command of a script, which may run over several lines. `text` gives the whole script with its changes."""

    def __init__(self, script: str, spans: list[tuple[int, int]]) -> None:
        self._before = script[: spans[0][0]]
        self._after = script[spans[-1][1] :]
        ends_before = [spans[0][0], *(end for _, end in spans)]
        self._words = [
            _Word(script[gap_start:start], script[start:end])
            for gap_start, (start, end) in zip(ends_before, spans, strict=False)
        ]

    @classmethod
    def of(cls, words: list[str]) -> "ShellLine":
        """Makes a line of words that no shell needs to expand."""
        text = " ".join(map(_quoted, words))
        return cls(text, next(_commands_in(text)))

    @classmethod
    def find(cls, script: str, ran: list[str]) -> "ShellLine | None":
        """Gives the command that has the most in common with the words that ran, and of several such the first."""
        names = {PurePosixPath(word).name for word in ran}
        programs = {PurePosixPath(word).name for word in ran[:3] if not word.startswith("-")}
        best, most = None, _MIN_WORDS_IN_COMMON - 1
        for spans in _commands_in(script):
            line = cls(script, spans)
            in_common = names.intersection(PurePosixPath(value).name for value in line.values)
            if in_common & programs and len(in_common) > most and line.values[0] not in _ONLY_PRINT:
                best, most = line, len(in_common)
        return best

    @property
    def values(self) -> list[str]:
        """Its words, without their quotes."""
        return [word.value for word in self._words]

    @property
    def text(self) -> str:
        """The script, with this command as it is now."""
        return self._before + "".join(word.gap + word.written for word in self._words) + self._after

    def position_of(self, *names: str) -> int | None:
        """Gives the position of the first word that is one of these files or programs, wherever it lies."""
        wanted = {PurePosixPath(name).name for name in names}
        found = (position for position, value in enumerate(self.values) if PurePosixPath(value).name in wanted)
        return next(found, None)

    def replace(self, position: int, value: str) -> None:
        """Puts another word in the place of one."""
        self._words[position].written = _quoted(value)

    def insert(self, position: int, values: list[str]) -> None:
        """Adds words before the one at `position`. At the end, they get a line of their own if the others have one."""
        added = [_Word(" ", _quoted(value)) for value in values]
        if position < len(self._words):
            added[0].gap, self._words[position].gap = self._words[position].gap, " "
        else:
            line_breaks = [word.gap for word in self._words if re.fullmatch(rf"\s*{_CONTINUATION}\s*", word.gap)]
            added[0].gap = line_breaks[-1] if line_breaks else " "
        self._words[position:position] = added

    def set_variable(self, name: str, value: str) -> None:
        """Sets a variable for this command alone."""
        for position, word in enumerate(self.values):
            if word.startswith(f"{name}="):
                self.replace(position, f"{name}={value}")
                return
        start = next(position for position, word in enumerate(self.values) if word not in _BEFORE_A_COMMAND)
        self.insert(start, [f"{name}={value}"])

    def set_option(self, name: str, value: str, within: slice) -> bool:
        """Changes an option wherever those words have it, and tells whether they do."""
        positions = self._positions_of_option(name, within)
        for position in reversed(positions):
            option, equals, _ = self.values[position].partition("=")
            if equals:
                self.replace(position, f"{option}={value}")
            elif self._has_a_value(position):
                self.replace(position + 1, value)
            else:
                self._words.insert(position + 1, _Word(" ", _quoted(value)))
        return bool(positions)

    def remove_option(self, name: str, within: slice, is_switch: bool) -> None:
        """Takes an option, with any value that it has, out of those words."""
        for position in reversed(self._positions_of_option(name, within)):
            has_two_words = not is_switch and "=" not in self.values[position]
            del self._words[position : position + (2 if has_two_words else 1)]

    def _positions_of_option(self, name: str, within: slice) -> list[int]:
        return [position for position in range(len(self._words))[within] if option_name(self.values[position]) == name]

    def _has_a_value(self, position: int) -> bool:
        return position + 1 < len(self._words) and not self.values[position + 1].startswith(("--", "$@"))


def option_name(word: str) -> str | None:
    """Gives the name in a word such as --name, --name=value or LLaMA-Factory's name=value."""
    if not word.startswith("--") and not ASSIGNMENT.fullmatch(word):
        return None
    return word.removeprefix("--").partition("=")[0].replace("-", "_")


def _quoted(value: str) -> str:
    """A shell takes NAME=VALUE for a variable only if the name is not in the quotes."""
    assignment = ASSIGNMENT.fullmatch(value)
    return f"{assignment['name']}={shlex.quote(assignment['value'])}" if assignment else shlex.quote(value)


def _commands_in(script: str) -> Iterator[list[tuple[int, int]]]:
    """Gives the spans of the words of each command."""
    spans: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(f"{script}\n"):
        if token["word"] and _is_whole(token["word"]):
            spans.append(token.span())
        elif token["separator"] and spans:
            yield spans
            spans = []


def _is_whole(word: str) -> bool:
    try:
        shlex.split(word)
    except ValueError:  # its quotes do not close, as in the prose of a here-document
        return False
    return True

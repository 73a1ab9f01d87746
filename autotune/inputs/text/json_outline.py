"""A pass over JSON or Hjson that gives what their parsers do not: the line of each key, and the cause of a mistake."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from autotune.inputs.text import file_limits
from autotune.inputs.text.thousands import check_no_grouped_number
from autotune.spec.errors import BadInput

# Spaces, commas and comments.
_GAP = re.compile(r"(?:[\s,]+|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z))*", re.DOTALL)
_QUOTED = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'"""
_MULTILINE_QUOTED = r"'''(?s:.*?)'''"
_LITERAL = r"(?:-?(?:0|[1-9]\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?|true|false|null|NaN|-?Infinity)"
_END_OF_VALUE = r"(?=[ \t]*(?:[,\]}#\n]|/[/*]|\Z))"
_KEY = re.compile(rf"""({_QUOTED}|[^\s,:{{}}\[\]"']+)\s*:""")
_VALUE = re.compile(f"{_MULTILINE_QUOTED}|{_QUOTED}|{_LITERAL}{_END_OF_VALUE}")
_REST_OF_LINE = re.compile(r"[^\n]*")

# Such as {{ stage }}, {% if %}, ${stage}, $stage, <stage> and BATCH_SIZE.
_TEMPLATE_BLANK = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\$\{.*?\}|\$\w+|<[\w -]+>|[A-Z][A-Za-z\d]*(_[A-Z\d]+)+\b")
_PYTHON_LITERAL = re.compile(r"(True|False|TRUE|FALSE|None)\s*([,\]}#/]|$)")
# A closing comma or bracket, a comment or another key, which Hjson would take for a part of the value.
_MORE_THAN_A_VALUE = re.compile(r'[,\]}]$|\s(#|//)|"\s*:')
_CURLY_QUOTES = "\u201c\u201d\u2018\u2019\u201e"
_LOOK_AHEAD = 200  # characters, so that a file of one long line is not searched again at every value


def skip_gap(text: str, start: int) -> int:
    """Gives the position of the next character that is not a space, a comma or part of a comment."""
    return _end_of_match(_GAP, text, start)


@dataclass
class _Bracket:
    """An object or a list that has been opened and not yet closed."""

    opener: str
    key: str  # dotted, and empty at the top level
    line: int
    indent: int


class _Outdent(NamedTuple):
    """A line whose indentation says that a section has ended, although its bracket is still open."""

    section: _Bracket
    line: int


class Outline:
    """Finds each key's line, and refuses what Hjson would misread without a word, such as a template's blanks."""

    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._position = 0
        self._line = 1
        self._indent = 0
        self._key_lines: dict[str, int] = {}
        self._key: str | None = None  # whose value comes next
        self._first_outdent: _Outdent | None = None
        self._brackets: list[_Bracket] = []
        start = skip_gap(text, 0)
        if not text.startswith(("{", "["), start):
            self._brackets.append(_Bracket("{", key="", line=1, indent=-1))  # Hjson needs no outer braces
        self._implied_brackets = len(self._brackets)

    def read(self) -> dict[str, str]:
        """Gives the place of each dotted key, or raises `BadInput`."""
        tokens = 0
        self._skip_gap()
        while self._position < len(self._text):
            tokens += 1
            if tokens > file_limits.MAX_VALUES:
                raise file_limits.too_many(self._place())
            self._read_token()
            self._skip_gap()
        if len(self._brackets) > self._implied_brackets:
            raise self._unclosed_error()
        return {key: f"{self._name}, line {line}" for key, line in self._key_lines.items()}

    def _read_token(self) -> None:
        character = self._text[self._position]
        if self._text.startswith(("{{", "{%"), self._position):
            self._check_bare_word()
            raise self._error("a '{' is doubled. Remove one.")
        if character in _CURLY_QUOTES:
            raise self._error(f'{character} is a typographic quote. Write " throughout.')
        if character in "{[":
            self._open(character)
        elif character in "}]":
            self._close(character)
        elif not self._brackets:
            raise self._error("stands after the closing '}'. Remove it, or the '}' too many above it.")
        elif self._key is None and self._brackets[-1].opener == "{":
            self._read_key()
        else:
            self._read_value()

    def _open(self, opener: str) -> None:
        key = self._key or ""
        if not key and self._brackets:
            key = f"{self._brackets[-1].key}.{self._position}"  # an item of a list has no name, so it gets one
        self._brackets.append(_Bracket(opener, key, self._line, self._indent))
        if len(self._brackets) > file_limits.MAX_DEPTH:
            raise file_limits.too_deep(self._place())
        self._key = None
        self._move_to(self._position + 1)

    def _close(self, closer: str) -> None:
        if len(self._brackets) <= self._implied_brackets:
            raise self._error(f"this '{closer}' closes nothing. Remove it, or the one too many above it.")
        self._brackets.pop()
        self._key = None
        self._move_to(self._position + 1)

    def _read_key(self) -> None:
        match = _KEY.match(self._text, self._position)
        if not match:
            found = self._rest_of_line()[:40]
            raise self._error(f"""is not valid JSON: expected '"key": value', and found '{found}'.""")
        section = self._brackets[-1]
        key = f"{section.key}.{_unquoted(match[1])}".removeprefix(".")
        is_outdented = self._line > section.line and self._indent <= section.indent
        if is_outdented and section.key and not self._first_outdent:
            self._first_outdent = _Outdent(section, self._line)
        if key in self._key_lines:  # DeepSpeed refuses this, and Accelerate takes the last
            raise self._error(f"'{key}' is given twice, first on line {self._key_lines[key]}. Keep one.")
        self._key = key
        self._key_lines[key] = self._line
        self._move_to(match.end())

    def _read_value(self) -> None:
        place = f"{self._place()}: {self._key}" if self._key else self._place()
        check_no_grouped_number(self._text, self._position, is_in_list=self._key is None, place=place)
        end = _end_of_match(_VALUE, self._text, self._position)
        if end == self._position:
            self._check_bare_word()
            end = _end_of_match(_REST_OF_LINE, self._text, self._position)
        self._key = None
        self._move_to(end)

    def _check_bare_word(self) -> None:
        """Hjson takes a value without quotes to the end of its line, commas and comments included."""
        rest = self._rest_of_line()
        blank = _TEMPLATE_BLANK.match(rest)
        if blank:
            raise self._error(f"'{blank[0]}' is a template's blank. Fill the template in first.")
        if rest in ("True", "False", "TRUE", "FALSE"):
            return  # alone on its line, it becomes text that is later read as a flag
        literal = _PYTHON_LITERAL.match(rest)
        if literal:
            in_json = "null" if literal[1] == "None" else literal[1].lower()
            raise self._error(f"JSON spells {literal[1]} as {in_json}.")
        if rest.startswith(('"', "'")):
            raise self._error("a quote is not closed on this line. Close it.")
        if _MORE_THAN_A_VALUE.search(rest):
            raise self._error(
                f"'{rest[:60]}' would be read as one piece of text. "
                "Put text in quotes, write a number like 0.5 or 5e8, and end each value with a comma."
            )

    def _unclosed_error(self) -> BadInput:
        """Blames the section that the indentation points to, because the brackets alone point to the outermost."""
        outdent = self._first_outdent
        section = outdent.section if outdent else self._brackets[-1]
        closer = "}" if section.opener == "{" else "]"
        if outdent:
            fix = f"Add '{closer}' before line {outdent.line}"
        else:
            fix = f"Add '{closer}', or check that the file is whole"
        place = f"{self._name}, line {section.line}"
        if section.key in self._key_lines:
            place += f": {section.key}"
        return BadInput(f"{place}: its '{section.opener}' is never closed. {fix}.")

    def _skip_gap(self) -> None:
        self._move_to(skip_gap(self._text, self._position))

    def _move_to(self, position: int) -> None:
        passed = self._text[self._position : position]
        if "\n" in passed:
            self._line += passed.count("\n")
            self._indent = len(passed.rpartition("\n")[2].expandtabs())
        self._position = position

    def _rest_of_line(self) -> str:
        ahead = self._text[self._position : self._position + _LOOK_AHEAD]
        return ahead.partition("\n")[0].strip()

    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _error(self, text: str) -> BadInput:
        if self._key:
            return BadInput(f"{self._place()}: {self._key}: {text}")
        return BadInput(f"{self._place()}: {text}")


def _end_of_match(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _unquoted(key: str) -> str:
    return key[1:-1] if key[0] in "\"'" else key

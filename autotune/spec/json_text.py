"""JSON, with the comments, trailing commas and bare words that DeepSpeed allows (Hjson)."""

import json
import re
from dataclasses import dataclass

import hjson

from autotune.spec import file_limits
from autotune.spec.document import Document
from autotune.spec.errors import BadInput

_GAP = re.compile(r"(?:[\s,]+|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_KEY = re.compile(rf"""({_QUOTED}|[^\s,:{{}}\[\]"']++)\s*:""")
_LITERAL = r"(?:-?(?:0|[1-9]\d*+)(?:\.\d*+)?(?:[eE][-+]?\d+)?|true|false|null|NaN|-?Infinity)"
_VALUE = re.compile(rf"'''(?s:.*?)'''|{_QUOTED}|{_LITERAL}(?=[ \t]*(?:[,\]}}#\n]|/[/*]|\Z))")
_REST_OF_LINE = re.compile(r"[^\n]*")
_TEMPLATE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\$\{.*?\}|\$\w+|<[\w -]+>|[A-Z][A-Za-z\d]*(_[A-Z\d]+)+\b")
_CURLY_QUOTES = "\u201c\u201d\u2018\u2019\u201e"


def first_character(text: str) -> str:
    """After any comments."""
    return text[_end(_GAP, text, 0) :][:1]


def parse_json(text: str, name: str) -> Document:
    """Like DeepSpeed, it also takes keys with no braces around them."""
    places = _Outline(text, name).read()
    try:
        try:
            content = json.loads(text)
        except json.JSONDecodeError:
            content = hjson.loads(text, object_pairs_hook=dict)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"{name}, line {error.lineno}: is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise file_limits.too_deep(name) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise BadInput(f"{name}: is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{name}: must be a JSON object, starting with '{{'.")
    return Document(name, content, places)


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


@dataclass
class _Bracket:
    opener: str
    key: str
    line: int
    indent: int


class _Outline:
    """Finds each key's line, and what Hjson would misread without a word, such as a template's blanks."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.at, self.line, self.indent = 0, 1, 0
        self.lines: dict[str, int] = {}
        self.has_braces = first_character(text) in "{["
        self.brackets = [] if self.has_braces else [_Bracket("{", "", 1, -1)]
        self.key: str | None = None  # whose value comes next
        self.outdented: tuple[_Bracket, int] | None = None  # the first section that its indentation says has ended

    def read(self) -> dict[str, str]:
        tokens = 0
        while self._move(_end(_GAP, self.text, self.at)) < len(self.text):
            if (tokens := tokens + 1) > file_limits.MAX_VALUES:
                raise file_limits.too_many(self._place())
            self._step()
        if len(self.brackets) > (not self.has_braces):
            raise self._unclosed()
        return {key: f"{self.name}, line {line}" for key, line in self.lines.items()}

    def _step(self) -> None:
        character = self.text[self.at]
        if self.text.startswith(("{{", "{%"), self.at):
            raise self._bare_word_error() or self._error("a '{' is doubled. Remove one.")
        if character in _CURLY_QUOTES:
            raise self._error(f'{character} is a typographic quote. Write " throughout.')
        if character in "{[":
            around = f"{self.brackets[-1].key}.{self.at}" if self.brackets else ""  # an item of a list has no name
            self.brackets.append(_Bracket(character, self.key or around, self.line, self.indent))
            if len(self.brackets) > file_limits.MAX_DEPTH:
                raise file_limits.too_deep(self._place())
            end = self.at + 1
        elif character in "}]":
            if len(self.brackets) <= (not self.has_braces):
                raise self._error(f"this '{character}' closes nothing. Remove it, or the one too many above it.")
            self.brackets.pop()
            end = self.at + 1
        elif not self.brackets:
            raise self._error("stands after the closing '}'. Remove it, or the '}' too many above it.")
        elif self.key is None and self.brackets[-1].opener == "{":
            self._read_key()
            return
        elif (end := _end(_VALUE, self.text, self.at)) == self.at:
            if error := self._bare_word_error():
                raise error
            end = _end(_REST_OF_LINE, self.text, self.at)
        self.key = None
        self._move(end)

    def _read_key(self) -> None:
        if not (match := _KEY.match(self.text, self.at)):
            raise self._error(f"""is not valid JSON: expected '"key": value', and found '{self._rest()[:40]}'.""")
        section = self.brackets[-1]
        key = f"{section.key}.{_unquoted(match[1])}".removeprefix(".")
        if self.indent <= section.indent and self.line > section.line and section.key and not self.outdented:
            self.outdented = (section, self.line)
        if key in self.lines:  # DeepSpeed refuses this, and Accelerate takes the last
            raise self._error(f"'{key}' is given twice, first on line {self.lines[key]}. Keep one.")
        self.key, self.lines[key] = key, self.line
        self._move(match.end())

    def _bare_word_error(self) -> BadInput | None:
        """Hjson takes a value without quotes to the end of its line, commas and comments included."""
        rest = self._rest()
        if blank := _TEMPLATE.match(rest):
            return self._error(f"'{blank[0]}' is a template's blank. Fill the template in first.")
        if spelt := re.match(r"(True|False|TRUE|FALSE|None)\s*([,\]}#/]|$)", rest):
            if rest == spelt[1] != "None":
                return None
            return self._error(f"JSON spells {spelt[1]} as {spelt[1].lower().replace('none', 'null')}.")
        if rest.startswith(('"', "'")):
            return self._error("a quote is not closed on this line. Close it.")
        if re.search(r'[,\]}]$|\s(#|//)|"\s*:', rest):
            return self._error(
                f"'{rest[:60]}' would be read as one piece of text. "
                "Put text in quotes, write a number like 0.5 or 5e8, and end each value with a comma."
            )
        return None

    def _unclosed(self) -> BadInput:
        section, before = self.outdented or (self.brackets[-1], None)
        closer = "}" if section.opener == "{" else "]"
        fix = f"Add '{closer}' before line {before}" if before else f"Add '{closer}', or check that the file is whole"
        named = f"{section.key}: " * (section.key in self.lines)
        return BadInput(f"{self.name}, line {section.line}: {named}its '{section.opener}' is never closed. {fix}.")

    def _move(self, end: int) -> int:
        if breaks := self.text.count("\n", self.at, end):
            self.line += breaks
            self.indent = len(self.text[self.text.rindex("\n", self.at, end) + 1 : end].expandtabs())
        self.at = end
        return end

    def _rest(self) -> str:
        return self.text[self.at : self.at + 200].partition("\n")[0].strip()

    def _place(self) -> str:
        return f"{self.name}, line {self.line}"

    def _error(self, text: str) -> BadInput:
        return BadInput(f"{self._place()}: {f'{self.key}: ' if self.key else ''}{text}")


def _unquoted(key: str) -> str:
    return key[1:-1] if key[0] in "\"'" else key

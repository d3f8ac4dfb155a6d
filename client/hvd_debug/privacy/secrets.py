"""Hides the secrets in variables, commands and text, and then every other copy of them."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from urllib.parse import quote, unquote

from . import named_secrets, secret_shapes
from .literals import COMMON_WORDS, WORD_END, WORD_START, any_of
from .named_secrets import MARK, OPTION, SETTERS, is_word
from .secret_names import Tie, is_secret

# A shorter value is hidden where it is named, and not searched for: it would match by chance.
_SHORTEST_COPY = 6
_LONGEST_COPY = 4096
# The pattern that finds copies takes some 200 bytes of memory for each character.
_MAX_COPY_CHARACTERS = 1 << 18
# A text this long may have been cut within a secret. A remnant this long is hidden too.
_SHORTEST_CUT_TEXT, _SHORTEST_CUT = 100, 8

_IN_TEXT = "secrets named in output, commands or source lines"
# Each works on what the ones before it have left. The phrase tells the user what was removed.
_FINDERS = [
    (secret_shapes.known_tokens, "access tokens or keys"),
    (secret_shapes.url_passwords, "passwords in URLs"),
    (secret_shapes.url_tokens, "passwords in URLs"),
    (secret_shapes.login_passwords, "passwords in URLs"),
    (secret_shapes.program_passwords, _IN_TEXT),
    (named_secrets.after_names, _IN_TEXT),
    (named_secrets.in_columns, _IN_TEXT),
]
# A colour code, also as JSON and repr() escape it.
_COLOUR = re.compile(r"(?:\x1b|\\(?:x1b|u001b|033))(?:\[[\d;:]{0,40}[mK]|\(B)")
_NAME = re.compile(r"[\w.+-]+")


class Secrets:
    """Hides secrets and remembers them, so that `copy_hider` can hide their other appearances."""

    def __init__(self, suspected: Iterable[str] = ()) -> None:
        """`suspected` are secrets from elsewhere, which the text may or may not hold."""
        self._suspected = set(suspected)
        self._values: set[str] = set()
        self._names: set[str] = set()
        self._phrases: set[str] = set()
        self._unsearched = 0

    def hide_in_variable(self, name: str, value: str) -> str:
        # Search even a value that is hidden whole: a URL's password in it may recur alone.
        cleaned = self.hide_in_text(value)
        return self._hide_named(name, value) if is_secret(name, value) else cleaned

    def hide_in_command(self, command: Sequence[str]) -> tuple[str, ...]:
        # A space within an argument must not end a password, so it is searched as a NUL.
        searched = " ".join(word.replace(" ", "\0") for word in command)
        line = " ".join(command)
        found = secret_shapes.program_passwords(searched, False)
        passwords = {line[each.start : each.end] for each in found}
        endings = tuple(sorted(passwords, key=len, reverse=True)[:100])
        cleaned = []
        for earlier, previous, word in zip(["", "", *command], ["", *command], command):
            name, equals, value = word.partition("=")
            if _is_secret_argument(earlier, previous, word):
                cleaned.append(self._hide_named(previous, word))
            elif equals and _NAME.fullmatch(name) and is_secret(name, value):
                cleaned.append(f"{name}={self._hide_named(name, value)}")
            elif word.endswith(endings):
                password = next(filter(word.endswith, endings))
                self._remember(password, _IN_TEXT)
                cleaned.append(self.hide_in_text(word.removesuffix(password) + MARK))
            else:
                cleaned.append(self.hide_in_text(word))
        return tuple(cleaned)

    def hide_in_text(self, text: str, *, is_source: bool = False) -> str:
        """Hide the secrets in a text. Source keeps its line breaks, as its lines are numbered."""
        searched = _blank_colours(text)
        for finder, phrase in _FINDERS:
            cleaned, done = None, 0
            for start, end, hide_copies in finder(searched, is_source):
                secret = searched[start:end].replace("\0", "")
                self._remember(secret if hide_copies else "", phrase)
                cleaned = cleaned or io.StringIO()
                cleaned.write(text[done:start] + MARK + "\n" * (is_source * secret.count("\n")))
                done = end
            if cleaned:
                text = cleaned.getvalue() + text[done:]
                searched = _blank_colours(text)
        return text

    def copy_hider(self) -> Callable[[str], str]:
        """A function that hides every secret found so far, wherever it stands."""
        spellings = self._spellings_to_search()
        if not spellings:
            return str
        words = {each for each in spellings if is_word(each) or each.isdigit()}
        pattern = any_of(spellings - words)
        if words:
            pattern += f"|{WORD_START}{any_of(words)}{WORD_END}"
        search = re.compile(pattern)
        long = "".join(f"\0{each}" for each in spellings if len(each) > _SHORTEST_CUT)
        starts = any_of(each[:_SHORTEST_CUT] for each in spellings if len(each) > _SHORTEST_CUT)
        at_the_end = re.compile(rf"{starts}[^\s…]{{0,256}}(?=…?$)")

        def hide(text: str) -> str:
            text = search.sub(self._hide_copy, text)
            # A long message or source line is cut short, perhaps within a secret.
            may_be_cut = len(text) >= _SHORTEST_CUT_TEXT
            cut = at_the_end.search(text, max(len(text) - 300, 0)) if may_be_cut else None
            if cut and f"\0{cut[0]}" in long:
                return text[: cut.start()] + MARK + text[cut.end() :]
            return text

        return hide

    def removed(self) -> list[str]:
        named = [_values_of(self._names)] if self._names else []
        unsearched = [f"but not other copies of the {self._unsearched:,} longest"]
        return named + sorted(self._phrases) + unsearched * bool(self._unsearched)

    def _spellings_to_search(self) -> set[str]:
        values = sorted(self._values | self._suspected, key=lambda value: (len(value), value))
        sizes = accumulate(map(len, values))
        kept = [value for value, size in zip(values, sizes) if size <= _MAX_COPY_CHARACTERS]
        self._unsearched = len(values) - len(kept)
        return {
            spelling[:_LONGEST_COPY]
            for value in kept
            for spelling in _spellings(value)
            if len(spelling) >= _SHORTEST_COPY
            and spelling.lower() not in COMMON_WORDS
            and spelling not in MARK
        }

    def _remember(self, value: str, phrase: str) -> None:
        self._values.add(value[:_LONGEST_COPY])
        self._phrases.add(phrase)

    def _hide_named(self, name: str, value: str) -> str:
        self._names.add(name)
        self._values.add(value[:_LONGEST_COPY])
        return MARK

    def _hide_copy(self, match: re.Match[str]) -> str:
        if match[0] in self._suspected and match[0] not in self._values:
            self._phrases.add("copies of secrets that this shell's variables hold")
        return MARK


def secrets_in(environment: Mapping[str, str]) -> set[str]:
    secrets = Secrets()
    for name, value in environment.items():
        secrets.hide_in_variable(name, value)
    return secrets._values


def _is_secret_argument(earlier: str, name: str, word: str) -> bool:
    """`--token X`, `--set db.password X`, or one of several pairs such as `DB.PASSWORD X`."""
    if not _NAME.fullmatch(name) or OPTION.fullmatch(word):
        return False
    if name.startswith("-") or earlier in SETTERS:
        return is_secret(name, word)
    return is_secret(name, word, Tie.PROSE if name.isalpha() and name.islower() else Tie.LAYOUT)


def _blank_colours(text: str) -> str:
    """Replace colour codes by as many NUL characters, which keeps every position."""
    return _COLOUR.sub(lambda code: "\0" * len(code[0]), text) if "[" in text else text


def _spellings(value: str) -> set[str]:
    """The value as programs print it: whole, escaped, or one line at a time under a prefix."""
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= 16}
    escaped = {json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace")}
    return {value, value.strip(), unquote(value), *escaped, *lines}


def _values_of(names: set[str], most: int = 10) -> str:
    shown = ", ".join(name[:60] for name in sorted(names)[:most])
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the value{'s' * (len(names) > 1)} of {shown}{more}"

"""Hides the secrets in variables, commands and text, and then the other copies of them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from urllib.parse import quote, unquote

from . import named_secrets
from .literals import AFTER_AN_ESCAPE, COMMON_WORDS, WORD_END, WORD_START, any_of
from .marks import MARK, MARK_START
from .quoted import clean_source
from .secret_names import is_secret
from .secret_shapes import by_shape, is_password_like, random_spans
from .settings import COMMIT, SHELL_WORD, clean_command, clean_command_line, clean_variable

# A shorter value is hidden where it is found, and not searched for: it would match by chance.
_SHORTEST_COPY = 6
_LONGEST_COPY = 4096
# The pattern that finds copies takes some 200 bytes of memory for each character.
_MAX_COPY_CHARACTERS = 1 << 18
# A text this long may have been cut within a secret. A remnant this long is hidden too.
_SHORTEST_CUT_TEXT, _SHORTEST_CUT = 100, 8

# A colour code, also as JSON and repr() escape it.
_COLOUR = re.compile(r"(?:\x1b|\\(?:x1b|u001b|033))(?:\[[\d;:]{0,40}[mK]|\(B)")
# A command: a line of `set -x` behind any launcher's prefix, one that a script announces or
# subprocess quotes, or one whose program logs in.
_COMMAND = re.compile(
    r"(?m)(?:^(?:[^\n+]{0,80}[:\]Z] ?)?\++ "
    r"|(?:(?i:running|executing|command|cmd):|^\$) (?=(?:[\w./-]{1,200} ){1,3}--?[a-zA-Z])"
    r"|(?P<quoted>Command ['\"](?!\[))"
    r"|(?<![\w./-])(?=(?:sshpass|curl|mysql\w*|redis-cli) -|(?:docker|podman|wandb) login ))"
    rf"(?P<code>(?(quoted).{{1,4096}}(?=['\"] )|{SHELL_WORD}(?: {SHELL_WORD}){{0,500}}))"
)
# A traceback's line of source, or a list of arguments.
_SOURCE = re.compile(
    r"""(?:", line \d+, in \S+\r?\n(?=[^\n"']{0,100} {4})(?!.{0,100} File ")"""
    r"|(?P<runs>Command '(?=\[)|(?=\['[^'\n]{1,200}', '-)))"
    r"(?P<code>(?(runs).{1,4096}?(?:'\]|(?!.))|.{1,4096}))"
)


class Secrets:
    """Call the `hide_in` methods on all text first, and only then `hide_copies`."""

    def __init__(self, suspected: Iterable[str] = ()) -> None:
        """`suspected` are secrets from elsewhere, which the text may or may not hold."""
        self.secrets = set(suspected)
        # Values that we only cannot vouch for. Most are ordinary words, such as a model's name.
        self.withheld: set[str] = set()
        self._public: set[str] = set()
        self._names: set[str] = set()
        self._phrases: set[str] = set()

    def note_public(self, text: str) -> None:
        """What looks random in this text is no key, wherever it recurs: a host's name, a commit."""
        self._public.update(text[start:end] for start, end in random_spans(text))

    def hide_in_variable(self, name: str, value: str) -> str:
        self._note_commit(name, value)
        return self.hide_in_text(clean_variable(name, value, self._withhold))

    def hide_in_command(self, command: Sequence[str]) -> tuple[str, ...]:
        if len(command) == 1:  # a process that sets its title puts all its words in one
            return (self._hide_recognised(clean_command_line(command[0], self._withhold)),)
        for option, value in zip(command, command[1:]):
            self._note_commit(option, value)
        return tuple(map(self._hide_recognised, clean_command(command, self._withhold)))

    def hide_in_text(self, text: str, *, is_source: bool = False) -> str:
        """Source keeps its line breaks, as its lines are numbered."""
        if text.isalnum():
            return text
        text = self._hide_recognised(text, is_source)
        if is_source:
            return self._hide_in_source(text)
        if " " in text:
            text = _SOURCE.sub(self._hide_in_code, _COMMAND.sub(self._hide_in_code, text))
        return text

    def hide_copies(self, text: str) -> str:
        """Hides the secrets found so far, and then whatever else looks like a key."""
        if len(text) < _SHORTEST_COPY:
            return text
        hidden = self._copies.sub(MARK, text)
        # A long message or source line is cut short, perhaps within a secret.
        if len(text) >= _SHORTEST_CUT_TEXT and (cut := self._cut_copies.search(hidden[-300:])):
            hidden = hidden.removesuffix(cut[0]) + MARK + ("…" if cut[0].endswith("…") else "")
        if hidden != text:
            self._phrases.add("copies of secrets")
        keys = [span for span in random_spans(hidden) if hidden[slice(*span)] not in self._public]
        return self._hide(hidden, keys)

    def hide_withheld(self, text: str, *, plain_words: bool) -> str:
        """Hides withheld values where they stand alone, and so are no part of a path or a name."""
        return self._withheld_copies.sub(
            lambda copy: MARK if plain_words or re.fullmatch(r"\S*\d\S*", copy[0]) else copy[0],
            text,
        )

    def removed(self) -> list[str]:
        names = sorted(name[:60] for name in self._names)
        listed = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
        return ([f"the values of {listed}"] if names else []) + sorted(self._phrases)

    def _note_commit(self, name: str, value: str) -> None:
        if COMMIT.fullmatch(name):
            self.note_public(value)

    def _withhold(self, name: str, value: str) -> str:
        if MARK_START not in value:
            self._hide_recognised(value)  # a URL's password may recur without the URL
            if is_secret(name, value):
                self._names.add(name)
            is_sure = is_secret(name, value) or is_password_like(value) or any(random_spans(value))
            (self.secrets if is_sure else self.withheld).add(value[:_LONGEST_COPY])
            if login := re.fullmatch(r"\w+:(\w+)", value):
                self.withheld.add(login[1])
        self._phrases.add("values that are not known to be harmless")
        return MARK

    def _hide_in_code(self, match: re.Match[str]) -> str:
        before, code = match[0].removesuffix(match["code"]), match["code"]
        if match.re is _COMMAND:
            return before + clean_command_line(code, self._withhold)
        return before + self._hide_in_source(code, "" if match["runs"] is None else "run")

    def _hide_in_source(self, source: str, within: str = "") -> str:
        cleaned = clean_source(source, self._withhold, within)
        if cleaned.split() != source.split():
            self._phrases.add("comments and strings in source")
        return cleaned

    def _hide_recognised(self, text: str, is_source: bool = False) -> str:
        # Colour codes become as many NUL characters, which keeps every position.
        searched = _COLOUR.sub(lambda code: "\0" * len(code[0]), text) if "[" in text else text
        spans = [*by_shape(searched), *named_secrets.after_names(searched, is_source)]
        spans += named_secrets.in_columns(searched)
        for start, end in spans:
            value = searched[start : min(end, start + _LONGEST_COPY)].replace("\0", "")
            # The word in "bad token: expired" is too ordinary to be hidden everywhere.
            (self.withheld if value.isalpha() and len(value) < 12 else self.secrets).add(value)
        return self._hide(text, spans, is_source)

    def _hide(self, text: str, spans: list[tuple[int, int]], keep_lines: bool = False) -> str:
        pieces, done = [], 0
        for start, end in sorted(spans):
            self._phrases.add("keys and passwords in output, source or names")
            if start >= done:  # or else it overlaps the one before
                pieces += [text[done:start], MARK]
            if keep_lines:
                pieces.append("\n" * text.count("\n", max(start, done), end))
            done = max(done, end)
        return "".join(pieces) + text[done:]

    @cached_property
    def _copies(self) -> re.Pattern[str]:
        spellings = self._spellings(self.secrets)
        words = {
            each for each in spellings if each.isdigit() or (each.isalpha() and len(each) < 12)
        }
        return re.compile(rf"{any_of(spellings - words)}|{WORD_START}{any_of(words)}{WORD_END}")

    @cached_property
    def _cut_copies(self) -> re.Pattern[str]:
        keys = (each for each in self._spellings(self.secrets) if each[:12].isalnum())
        starts = any_of(key[:_SHORTEST_CUT] for key in keys if len(key) > _SHORTEST_CUT)
        return re.compile(rf"{starts}\S*\Z")

    @cached_property
    def _withheld_copies(self) -> re.Pattern[str]:
        # Lists of addresses and ports differ on every host, and would only swell the pattern.
        values = {v for v in self.withheld if len(v) <= 100 and re.search(r"[^\W\d]|^\d+$", v)}
        copy = any_of(self._spellings(values))
        return re.compile(rf"(?:(?<![\w/.-])|{AFTER_AN_ESCAPE}){copy}(?![\w/(-]|\.\w)")

    def _spellings(self, values: set[str]) -> set[str]:
        """The values as programs print them: whole, escaped, or a line at a time under a prefix."""
        spellings = set()
        ordered = sorted(values, key=lambda value: (len(value), value))
        for value, size in zip(ordered, accumulate(map(len, ordered))):
            if size > _MAX_COPY_CHARACTERS:
                self._phrases.add("not the copies of the longest values, which are too many")
                break
            spellings |= {value, value.strip(), unquote(value), quote(value, "", errors="replace")}
            spellings |= {json.dumps(value)[1:-1], repr(value)[1:-1]}
            spellings |= {line.strip() for line in value.splitlines() if len(line.strip()) >= 16}
        long = (each for each in spellings if len(each) >= _SHORTEST_COPY and each not in MARK)
        return {each for each in long if each.lower() not in COMMON_WORDS}


def secrets_in(environment: Mapping[str, str]) -> set[str]:
    found = Secrets()
    for name, value in environment.items():
        found.hide_in_variable(name, value)
    return found.secrets

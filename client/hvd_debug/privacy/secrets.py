"""Finds secrets by where they stand or how they look, and then wherever they recur."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

from .literals import COMMON_WORDS, WORD_END, WORD_START, any_of
from .secret_names import is_secret, may_name_a_secret

MARK = "[redacted]"
# A shorter value is hidden where it is named, and not searched for: it would match by chance.
SHORTEST_RECURRING = 6
_LONGEST_RECURRING = 4096
_SHORTEST_CUT, _SHORTEST_CUT_TEXT = 8, 100

# Every repeat here is bounded or anchored to the start of a word, so that a search stays linear.
_NAME = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,80})(?:
        (?P<tight>=)(?!=)
      | (?:\\?["']\]?)?(?:[ \t]{0,40}=(?!=)|:[ ]str[ ]=|:(?=[ \t"']|\\"))[ \t]{0,40}
      | (?P<listed>["'],[ ]?)(?=["'])
      | (?P<spaced>[ \t]{1,8})(?!-)
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:[bfr]?(?P<quote>\\?["'])(?P<quoted>(?:\\.|[^\\\n]){0,4096}?)(?:(?P=quote)|$)
      | (?:(?:Bearer|Basic|Token)[ ])?
        (?P<bare>(?:(?![&;,][\w-]{1,80}=)[^\s"'\x1b])+))""",
    re.VERBOSE | re.MULTILINE,
)
_CODE = re.compile(r"[A-Za-z_][\w.]*(\(|\[[\w:-]*(\]|$))|(self|args|cfg|config|os)\.|[\[{(<]")
_IDENTIFIER = re.compile(r"[A-Za-z_.]+")
_URL_PASSWORD = re.compile(r"://[^\s/:@\"']{0,256}:(?!\d+/)(?P<secret>[^\s\"']{1,256})@(?=[\w\[])")
_URL_TOKEN = re.compile(r"https?://(?P<secret>[\w.~%-]{16,256}):?@")
_SHAPES = re.compile(
    WORD_START
    + r"""(?:
        hf_[A-Za-z0-9]{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}
      | sk-(?=[\w-]{0,40}\d)[\w-]{20,} | [sr]k_live_\w{16,} | xox[abeprs]-[\w-]{10,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | ya29\.[\w-]{20,} | nvapi-[\w-]{30,}
      | pypi-AgE[\w-]{30,} | dapi[0-9a-f]{32} | wandb_v1_\w{30,}
      | (?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
      | (?<=Bearer[ ])[\w.~+/=-]{12,} | (?<=hooks\.slack\.com/services/)[\w/]{20,}
      | -----BEGIN[A-Z ]{0,30}PRIVATE[ ]KEY-----(?s:.*?)(?:-----END[A-Z ]{0,40}-----|\Z)
    )""",
    re.VERBOSE,
)
# Cheap tests that spare most text the searches above.
_SHAPE_HINT = re.compile(
    r"hf_|gh._|github_|glpat|sk-|k_live|xox|A[KS]IA|AIza|ya29|nvapi|pypi-|dapi|wandb_|eyJ|Bearer"
    r"|hooks\.|BEGIN"
)
_NAME_HINT = re.compile(
    r"pass|secret|cred|auth|cookie|hook|key|token|conn|jwt|dsn|p[aw]|s[ai]|bear"
)


class Secrets:
    """Hides secrets and remembers them, so that `recurring` can hide their other appearances."""

    def __init__(self, suspected: Iterable[str] = ()) -> None:
        """`suspected` are secrets from elsewhere, which the text may or may not hold."""
        self._suspected = set(suspected)
        self._values: set[str] = set()
        self._names: set[str] = set()
        self._kinds: set[str] = set()

    def hide_in_variable(self, name: str, value: str) -> str:
        if not is_secret(name, value):
            return self.hide_in_text(value)
        self._names.add(name)
        self.hide_in_text(value)  # a part of it, such as a URL's password, may recur alone
        return self._hide(value)

    def hide_in_command(self, command: Sequence[str]) -> tuple[str, ...]:
        cleaned = []
        for earlier, previous, word in zip(["", "", *command], ["", *command], command):
            name, equals, value = word.partition("=")
            # MPICH passes a variable as `-genv NAME VALUE`.
            follows_name = previous.startswith("-") or earlier in ("-genv", "-env")
            is_value = follows_name and "=" not in previous and not _is_option(word)
            if is_value and is_secret(previous, word):
                self._names.add(previous)
                cleaned.append(self._hide(word))
            elif equals and re.fullmatch(r"[\w.+-]+", name) and is_secret(name, value):
                self._names.add(name)
                cleaned.append(f"{name}={self._hide(value)}")
            else:
                cleaned.append(self.hide_in_text(word))
        return tuple(cleaned)

    def hide_in_text(self, text: str, *, is_source: bool = False) -> str:
        if _SHAPE_HINT.search(text):
            text = _SHAPES.sub(self._hide_shape, text)
        if "://" in text and "@" in text:
            text = _URL_TOKEN.sub(self._hide_in_url, _URL_PASSWORD.sub(self._hide_in_url, text))
        return self._hide_named(text, is_source) if _NAME_HINT.search(text.lower()) else text

    def recurring(self) -> Callable[[str], str]:
        """A function that hides every secret found so far."""
        spellings = {
            spelling[:_LONGEST_RECURRING]
            for value in self._values | self._suspected
            for spelling in _spellings(value)
            if len(spelling) >= SHORTEST_RECURRING
            and spelling.lower() not in COMMON_WORDS
            and spelling not in MARK
        }
        if not spellings:
            return str
        words = {each for each in spellings if _is_word(each) or each.isdigit()}
        pattern = any_of(spellings - words)
        if words:
            pattern += f"|{WORD_START}{any_of(words)}{WORD_END}"
        search = re.compile(pattern)
        long = "".join(f"\0{each}" for each in spellings if len(each) > _SHORTEST_CUT)
        starts = any_of(each[:_SHORTEST_CUT] for each in spellings if len(each) > _SHORTEST_CUT)
        at_the_end = re.compile(rf"{starts}[^\s…]{{0,256}}(?=…?$)")

        def hide(text: str) -> str:
            # A long message or source line is cut short, perhaps within a secret.
            text = search.sub(self._hide_copy, text)
            cut = at_the_end.search(text) if len(text) >= _SHORTEST_CUT_TEXT else None
            if cut and f"\0{cut[0]}" in long:
                return text[: cut.start()] + MARK + text[cut.end() :]
            return text

        return hide

    def removed(self) -> list[str]:
        named = [_values_of(self._names)] if self._names else []
        return named + sorted(self._kinds)

    def _hide(self, value: str) -> str:
        self._values.add(value)
        return MARK

    def _hide_copy(self, match: re.Match[str]) -> str:
        if match[0] in self._suspected and match[0] not in self._values:
            self._kinds.add("copies of secrets that this shell's variables hold")
        return MARK

    def _hide_shape(self, match: re.Match[str]) -> str:
        self._kinds.add("access tokens or keys")
        return self._hide(match[0])

    def _hide_in_url(self, match: re.Match[str]) -> str:
        if match["secret"] == MARK:
            return match[0]
        self._kinds.add("passwords in URLs")
        start, end = (edge - match.start() for edge in match.span("secret"))
        return match[0][:start] + self._hide(match["secret"]) + match[0][end:]

    def _hide_named(self, text: str, is_source: bool) -> str:
        pieces, done, searched = [], 0, 0
        for named in _NAME.finditer(text):
            if named.start() < max(done, searched) or not _introduces_a_value(named):
                continue
            found = _VALUE.match(text, named.end())
            if found and len(found["bare"] or "") > 256:
                searched = found.end()  # or each name within it would read the rest again
            if span := found and _secret_span(named, found, is_source):
                value = text[slice(*span)]
                self._kinds.add("secrets named in output, commands or source lines")
                # In "bad token: expired" the word is hidden, but is too ordinary to search for.
                if not _is_word(value) or named["tight"] or named["spaced"]:
                    self._values.add(value)
                pieces += [text[done : span[0]], MARK]
                done = span[1]
        return "".join(pieces) + text[done:]


def secrets_in(environment: Mapping[str, str]) -> set[str]:
    secrets = Secrets()
    for name, value in environment.items():
        secrets.hide_in_variable(name, value)
    return secrets._values


def _introduces_a_value(named: re.Match[str]) -> bool:
    name = named["name"]
    # `--token x` and environ.get("TOKEN", "x"), but not `token x` or ["token", "label"].
    is_prose = named["spaced"] or (named["listed"] and not name.isupper())
    return (name.startswith("-") or not is_prose) and may_name_a_secret(name)


def _secret_span(
    named: re.Match[str], found: re.Match[str], is_source: bool
) -> tuple[int, int] | None:
    """Where the value that follows a name lies, if it is a secret."""
    name = named["name"]
    if found["quote"]:
        value = found["quoted"]
        is_next_name = named["listed"] and (_is_option(value) or re.fullmatch("[A-Z_]+", value))
        return found.span("quoted") if is_secret(name, value) and not is_next_name else None
    value = found["bare"].rstrip(",;)}]\\")
    if value.startswith(MARK[:-1]) or _CODE.match(value):
        return None
    is_shell = name.startswith("-") or (named["tight"] and name.isupper())
    is_variable = _IDENTIFIER.fullmatch(value) and (is_source or value.lower() == name.lower())
    if (is_variable and not is_shell) or not is_secret(name, value):
        return None
    return found.start("bare"), found.start("bare") + len(value)


def _is_option(word: str) -> bool:
    return bool(re.fullmatch(r"--[a-z][\w-]*(=.*)?|-[a-zA-Z]{1,2}|--", word))


def _is_word(value: str) -> bool:
    return value.isalpha() and len(value) < 12


def _spellings(value: str) -> set[str]:
    """The value as programs print it: whole, escaped, or one line at a time under a prefix."""
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= 16}
    escaped = {json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace")}
    return {value, value.strip(), unquote(value), *escaped, *lines}


def _values_of(names: set[str], most: int = 10) -> str:
    shown = ", ".join(name[:60] for name in sorted(names)[:most])
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the value{'s' * (len(names) > 1)} of {shown}{more}"

"""Finds the secrets that no name announces: by their place in a URL or login, or by their look.

As in named_secrets.py, colour codes have been replaced by NUL characters.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby

from .marks import MARK_START

# In these schemes a path may hold an "@", so `host:8080/a@b` is no user, password and host.
_HOST_PORT_AND_PATH = (
    r"(?:(?<=http://)|(?<=https://)|(?<=ssh://)|(?<=docker://)|(?<=hdfs://))"
    r"[^\s/:@]{1,256}:(?:\d{0,3}(?:22|80|443|000)|8\d{3})/"
)
# Before a colon, these words are labels and no users: rank0:node1@..., mailto:alice@...
_LABEL = (
    r"(?i:(?:rank|proxy|worker|task|node|host|cuda|gpu)[_-]?\d*|mailto|from|to|cc|e?mail|ssh"
    r"|author|contact|debug|info|warning|error|password|secret)"
)
# Each is searched for only in a text that holds its hint. The group `secret` is hidden.
_SHAPES = [
    ("PRIVATE", r"(?P<secret>-----BEGIN[A-Z ]{0,40}-----(?s:.*?)(?:-----END[A-Z ]{0,40}-----|\Z))"),
    # These may be short enough to spell words by chance.
    (
        "",
        r"\b(?P<secret>(?:A[KS]IA|(?:hf|gh[pousr])_(?=[^\W_]{30})|(?:sk|glpat|xox.)-(?=\S{0,40}\d)|eyJ)[\w.-]{16,})",
    ),
    ("Bearer", r"Bearer[ ](?P<secret>[\w.~+/=-]{12,})"),
    # A long message may have been cut, with "…", before the URL's "@".
    (
        "://",
        rf"""://(?!{_HOST_PORT_AND_PATH})[^\s/:@"']{{0,256}}:(?!\d+…)"""
        r"""(?P<secret>[^\s"']{1,256}(?=@[\w\[…])|[^\s"'@/\]]{1,256}(?=…))""",
    ),
    ("://", r"https?://(?P<secret>[\w.~%-]{16,256}):?@"),
    ("://", r"(?<=[\w/\]])[?&][\w.-]{1,40}=(?P<secret>[\w.~%+/=-]{6,})"),
    (
        "@",
        r"(?<![\w.\[/-])(?<!INFO:)(?<!DEBUG:)(?<!WARNING:)(?<!ERROR:)"
        rf"(?!{_LABEL}:)[A-Za-z_][\w.-]{{0,63}}\0*:(?![\d:.]{{1,7}}@|/)\0*"
        r"""(?P<secret>[^\s"':\[\]\0]{3,128})\0*@(?!sha\d+:)(?=[\w\[\0])""",
    ),
    # Oracle's user/password@database, but no repository@version and no metric such as val/acc@5.
    (
        "@",
        r"""(?<![\w./-])(?<!\w[@:](?=\w+\d))[A-Za-z]\w{0,63}/(?P<secret>[^\s"'/@\[\]]{3,128})"""
        r"@(?!v?\d+(?:\.\d+){0,2}(?![\d.])|main\b|master\b|sha\d+:)[\w/]",
    ),
]
_PATTERNS = [(hint, re.compile(pattern)) for hint, pattern in _SHAPES]

# What rules for passwords bring about: a word with a digit and a symbol, or with digits for vowels.
_PASSWORD_LIKE = re.compile(
    r"(?=.{6,64}$)(?=.*[A-Za-z]{2})(?:(?=.*(?:\d|[!#$][A-Z]))[A-Za-z\d]+[!#$&*][\w!#$%&*@^?]*"
    r"|[A-Z][a-z]*(?:[01345]+[a-z]{2,})+\d*)"
)
# Outside quotes, most symbols could be arithmetic.
_LONE_WORD = re.compile(r"""(?<=["'])[^\s"']{6,64}(?=["'])|(?<!\S)\w{5,63}!(?!\S)""")

_CANDIDATE = re.compile(r"[A-Za-z0-9][A-Za-z0-9+/_-]{15,}={0,2}")
# A C++ symbol, or one of our own marks.
_NO_KEY = re.compile(r"_Z[A-Z]{0,4}(?:\d|S[a-z])|\[redacted-")
_SEGMENT = re.compile(r"[A-Za-z0-9]+=*")
_PIECE = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{3,}(?![a-z])")
# Letters that can be spoken, or an abbreviation of this field.
_WORD = re.compile(
    r"(?i)(?!.*(?:[^aeiouy]{5}|q[^u]|j[^aeious]))(?=.*[aeiouy]).{3,}|.*ccl.*|cudnn.*|lstm|http"
)
_HEXADECIMAL = re.compile(r"(?i)(?=.*\d)(?=.*[a-f])[0-9a-f]{16,}")
# A UUID, unless it is a GPU's, or a licence key.
_IN_GROUPS = re.compile(
    r"(?<!GPU-)(?<!MIG-)(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?<![\w-])(?=[\w-]{0,9}[A-Z]\d)[A-Z\d]{4,5}(?:-[A-Z\d]{4,5}){3,7}(?![\w-])"
)
# An address, a time stamp or a name in CamelCase.
_TECHNICAL = re.compile(r"(?:0x|0000)[0-9a-fA-F]{1,16}$|\d{8}T\d+Z?$|(?:[A-Z][a-z]{2,})+$")
_BEFORE_A_HASH = re.compile(
    r"(?i)(?:commits?|revision|\brev|git|sha\d*|hash|version|blob|tree|snapshots)\W{1,4}(?:id\W)?$"
)
_LONGEST_JUDGED = 256


def by_shape(text: str) -> Iterator[tuple[int, int]]:
    for hint, pattern in _PATTERNS:
        for match in pattern.finditer(text) if hint in text else ():
            if not match["secret"].strip("\0").startswith(MARK_START):
                yield match.span("secret")
    yield from (word.span() for word in _LONE_WORD.finditer(text) if is_password_like(word[0]))


def is_password_like(value: str) -> bool:
    """Whether it looks like a password even with no name beside it."""
    return bool(_PASSWORD_LIKE.fullmatch(value))


def random_spans(text: str) -> Iterator[tuple[int, int]]:
    """What looks random enough to be a key: long runs of characters that spell no words."""
    for candidate in _CANDIDATE.finditer(text):
        if _NO_KEY.match(text, max(candidate.start() - 1, 0)):
            continue
        if candidate[0].islower() and not re.search(r"\d|[a-z]{20}", candidate[0]):
            continue
        if keys := [key.span() for key in _IN_GROUPS.finditer(text, *candidate.span())]:
            yield from keys
            continue
        # Base64 holds the characters that also separate folders and words. So judge each stretch
        # of segments that are no words as one.
        segments = _SEGMENT.finditer(text, *candidate.span())
        for is_word, stretch in groupby(segments, lambda segment: _is_readable(segment[0])):
            spans = [] if is_word else [segment.span() for segment in stretch]
            if spans and _is_key(text, spans[0][0], spans[-1][1]):
                yield spans[0][0], spans[-1][1]


def _is_readable(segment: str) -> bool:
    segment = segment[:_LONGEST_JUDGED]
    if segment.isdigit() or _HEXADECIMAL.fullmatch(segment):
        return segment.isdigit() and len(segment) > 3
    words = [piece for piece in _PIECE.findall(segment) if _WORD.fullmatch(piece)]
    if len(segment) < 16:
        return sum(map(len, words)) >= 0.75 * len(segment)
    # Chance spells many short words and seldom long ones, and it uses rare letters as often as any.
    spelled = sum(len(word) - 1 for word in words) - len(re.findall("(?i)[jqxz]", segment))
    return bool(_TECHNICAL.match(segment)) or spelled >= 0.55 * len(segment)


def _is_key(text: str, start: int, end: int) -> bool:
    stretch = text[start : min(end, start + _LONGEST_JUDGED)]
    segments = _SEGMENT.findall(stretch)
    if _BEFORE_A_HASH.search(text, max(start - 20, 0), start) and _HEXADECIMAL.match(segments[0]):
        return False
    if max(map(len, segments)) >= 16:
        return True
    changes_of_case = len(re.findall(r"[a-z][A-Z]|[a-z]\d+[A-Z]", stretch))
    return len(stretch) >= 16 and changes_of_case >= 3

"""The marks that stand for hidden values, and that still show where ranks differ.

A value that is alike wherever it occurs becomes `[redacted]`. Values that differ become
`[redacted-1]`, `[redacted-2]` and so on. On its way to the host that numbers them, a mark carries
a salted digest of its value. No bundle or report does, since guesses could be tested against it.
"""

from __future__ import annotations

import hmac
import os
import re
from collections import defaultdict
from collections.abc import Hashable

MARK = "[redacted]"
MARK_START = MARK[:-1]
_WITH_DIGEST = re.compile(r"\[redacted-([0-9a-f]+)-([0-9a-f]{24})\]")
_OWN_SALT = os.urandom(8).hex()


def with_digest(salt: str, original: str, cleaned: str) -> str:
    if cleaned == original or _WITH_DIGEST.search(cleaned):
        return cleaned
    salt = salt.encode().hex() or _OWN_SALT
    return cleaned.replace(MARK, f"{MARK_START}-{salt}-{_digest(salt, original)}]", 1)


def numbered(texts: list[tuple[Hashable, str, str]]) -> list[str]:
    """Each text is given with a label and its original. Those of one label are compared."""
    # For texts that read alike once cleaned: the (salt, digest) of each from another host,
    # and ("", original) of each from this one.
    values: dict[Hashable, set[tuple[str, str]]] = defaultdict(set)
    split = []
    for label, original, cleaned in texts:
        plain, sent = _WITH_DIGEST.sub(MARK, cleaned), _WITH_DIGEST.search(original)
        value = (sent[1], sent[2]) if sent else ("", original)
        split.append((label, plain, value))
        if plain != original:
            values[label, plain].add(value)
    marks = defaultdict(dict, {alike: _marks_for(each) for alike, each in values.items()})
    return [text.replace(MARK, marks[label, text].get(one, MARK), 1) for label, text, one in split]


def _marks_for(values: set[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Empty if the values are alike, or if their salts differ and they cannot be compared."""
    salt, *other_salts = {salt for salt, _ in values if salt} or {_OWN_SALT}
    digests = {value: value[1] if value[0] else _digest(salt, value[1]) for value in values}
    numbers = {digest: n for n, digest in enumerate(sorted(set(digests.values())), 1)}
    if other_salts or len(numbers) < 2:
        return {}
    return {value: f"{MARK_START}-{numbers[digest]}]" for value, digest in digests.items()}


def _digest(salt: str, value: str) -> str:
    return hmac.digest(salt.encode(), value.encode(errors="replace"), "sha256").hex()[:24]

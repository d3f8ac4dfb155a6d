"""Decides from a name, and from how a value is tied to it, whether the value is a secret.

Training code is full of tokens, keys and passes that are no secrets, so names are judged word by
word. The vaguer the name and the looser the tie, the more the value itself must look like one.
"""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache


class Tie(IntEnum):
    """How a value is attached to the name before it."""

    PROSE = 0  # password X
    LAYOUT = 1  # | password | X |
    ASSIGNED = 2  # password=X


class _Secrecy(IntEnum):
    ORDINARY = -1
    VAGUE = 0  # key, eos_token
    LIKELY = 1  # token, pass
    SURE = 2  # password, HF_TOKEN


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PASSWORD = r"passw(or|r)?d|pswd|passphrase|passcode|(api|access|auth|private|secret)key"
_ENDS_IN_PASSWORD = re.compile(rf"({_PASSWORD})$")
_SECRET_WORD = re.compile(
    _PASSWORD + r"|secret(?!ar)|credential|authorization|cookie|webhook|connectionstring"
    r"|preconditiontransports"
)
_ABBREVIATIONS = _words("auth bearer creds dsn jwt pat pw pwd sas sig")
# A name with such an ending says where a secret is kept or how it is used, or is a file or tensor.
_SETTINGS = _words("""
    backend bias budget count dim dir dropout enabled endpoint error exception file format header
    helper ids index json len length limit method mode name path prefix provider py sh size sock
    timeout ttl txt type weight yaml yml
""")
_MODEL_TOKENS = _words("""
    bos class cls end eos eot first image last mask max min new next num pad per sep special start
    stop unk
""")
# What precedes "pass" in names that are no passwords: BYPASS, SSH_ASKPASS, forward_pass.
_OTHER_PASSES = _words("""
    all ask back backward band bwd by com encom first forward fwd high low multi no one over per
    post pre render second single sub sur tres two under
""")
# What a key, a token or a pass belongs to when it is a secret.
_OWNERS = _words("""
    access account admin api app auth aws client db deploy encryption ftp hf hmac ldap licence
    license login mail master mongo mysql openai pg private proxy redis root session shared signing
    smtp sql ssh storage subscription user vault wandb
""")
_JOINED = re.compile(rf"(.+?)(pass|pwd|token)|({'|'.join(sorted(_OWNERS))})(key|pw)")

# Switches, small numbers, measures, references to a variable, key files' paths, and our own mark.
_HARMLESS = re.compile(
    r"|(?i:true|false|yes|no|on|off|none|null|auto)|-?\d{1,4}(\.\d+)?([mun]?s|%)?|\*+|\[redacted\]"
    r"|\$[A-Z_]+|\$\{\w+\}|\{[\w.]*\}|%s|[~/][\w./-]*\.(json|pem|key|txt|ya?ml)"
)
# What stands beside a name without being its value: another heading, a status, or a ruled line.
_NEIGHBOUR = re.compile(
    r"[A-Z]{1,11}|[A-Z]+_[A-Z_]+|\W+|(?i:description|done|email|expires|failed|host|missing|name"
    r"|not|ok|port|required|role|set|status|type|unset|user|username|value)"
)
_COUNT = re.compile(r"\d[\d,._]{0,12}[kKMB]?")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=-]{16,}")
# Letters with digits or symbols, or a long jumble; but no path, file, call or name_like_this1.
_PASSWORD_LIKE = re.compile(
    r"(?=.*[\d!#$%&*@^]|(?=.{12})(.*[a-z][A-Z]|.*-.*-))(?=.*[A-Za-z])"
    r"(?![a-z]+\d*(_[a-z]+\d*)+$|.*\.[a-z]{2,4}$)[^\s/=()]{6,}"
)
_LONGEST_JUDGED = 512
_HINT = re.compile(r"pa[st]|ps?w|secr|cred|auth|[ch]ook|key|token|con[dn]|jwt|dsn|sas|sig|bear")


def is_secret(name: str, value: str, tie: Tie = Tie.ASSIGNED) -> bool:
    """Whether `value` is a secret when it follows a variable, option or label of this name."""
    kind, value = _secrecy_of(name[-_LONGEST_JUDGED:]), value[:_LONGEST_JUDGED]
    if kind is _Secrecy.ORDINARY or _is_harmless(name, value, tie):
        return False
    if kind is _Secrecy.VAGUE:
        return tie > Tie.PROSE and bool(_RANDOM.fullmatch(value))
    certainty = kind + tie
    if certainty >= 3 or (certainty == 2 and _PASSWORD_LIKE.fullmatch(value)):
        return True
    return bool(_RANDOM.fullmatch(value))


def may_hold_a_name(text: str) -> bool:
    """A cheap test that spares most text a search for names."""
    return bool(_HINT.search(text.lower()))


def may_name_a_secret(name: str) -> bool:
    return _secrecy_of(name) is not _Secrecy.ORDINARY


def _is_harmless(name: str, value: str, tie: Tie) -> bool:
    return bool(
        _HARMLESS.fullmatch(value)
        or (tie < Tie.ASSIGNED and _NEIGHBOUR.fullmatch(value))
        or (name.endswith(("token", "Token")) and _COUNT.fullmatch(value))
        or (name.upper() in ("PWD", "OLDPWD") and value.startswith(("/", "~")))
    )


@lru_cache(maxsize=4096)
def _secrecy_of(name: str) -> _Secrecy:
    words = [part for word in _WORD.findall(name) for part in _split(word)]
    if not words or words[-1] in _SETTINGS:
        return _Secrecy.ORDINARY
    last, before, joined = words[-1], "".join(words[-2:-1]), "".join(words)
    # A test's PASS is no variable.
    is_variable = name.rpartition(".")[2].isupper() and name != "PASS"
    secrecy = _Secrecy.SURE if is_variable or before in _OWNERS else _Secrecy.LIKELY
    if _ENDS_IN_PASSWORD.search(joined):
        return _Secrecy.SURE
    if _SECRET_WORD.search(joined) or last in _ABBREVIATIONS:
        return secrecy
    if last == "token":
        return _Secrecy.VAGUE if before in _MODEL_TOKENS else secrecy
    if last == "pass":
        return _Secrecy.ORDINARY if before in _OTHER_PASSES else secrecy
    if last in ("key", "keys"):
        return secrecy if secrecy is _Secrecy.SURE or name == "--key" else _Secrecy.VAGUE
    if any(a in _OWNERS and b in ("pass", "pw", "pwd") for a, b in zip(words, words[1:])):
        return secrecy  # DB_PASS_PROD
    if is_variable and {"token", "key"} & set(words):
        return _Secrecy.VAGUE if last == "id" or _MODEL_TOKENS & set(words) else _Secrecy.LIKELY
    return (
        _Secrecy.VAGUE
        if {"token", "tokens", "key", "signature"} & set(words)
        else _Secrecy.ORDINARY
    )


def _split(word: str) -> list[str]:
    """`SSHPASS` gives `ssh` and `pass`."""
    joined = _JOINED.fullmatch(word.lower())
    return [part for part in joined.groups() if part] if joined else [word.lower()]

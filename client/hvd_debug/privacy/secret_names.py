"""Decides from a name, and from how a value is tied to it, whether the value is a secret.

The vaguer the name and the looser the tie, the more the value itself must look like one.
"""

from __future__ import annotations

import re
from enum import IntEnum

from hvd_debug_proto.secrecy import Secrecy
from hvd_debug_proto.secrecy import secrecy_of as secrecy_of

# Words after which a command takes a name and then its value.
SETTERS = {"set", "setenv", "--set", "-genv", "-env", "--env", "--conf", "--opts", "--param"}
SETTERS |= {"-mca", "--mca"}
OPTION = re.compile(
    r"--[A-Za-z][\w.-]*=?|-[a-zA-Z]{1,3}|--|-(?:genv\w*|host\w*|iface|launcher|[a-z]+-[a-z-]+)"
)


class Tie(IntEnum):
    """How a value is attached to the name before it."""

    PROSE = 0  # password X
    LAYOUT = 1  # | password | X |
    ASSIGNED = 2  # password=X


# Switches, small numbers, measures, references to a variable, key files' paths, and our own marks.
_HARMLESS = re.compile(
    r"|(?i:true|false|yes|no|on|off|none|null|auto)|-?\d{1,3}(\.\d+)?([mun]?s|%)?|\*+|\[redacted.*"
    r"|\$[A-Z_]+|\$\{\w+\}|\{[\w.]*\}|%s|[~/][\w./-]*\.(json|pem|key|txt|ya?ml)"
)
# What stands beside a name without being its value: another heading, a status, or a ruled line.
_NEIGHBOUR = re.compile(
    r"[A-Z]{1,11}|[A-Z]+_[A-Z_]+|\W+|(?i:description|done|email|expires|failed|host|missing|name"
    r"|not|ok|port|required|role|set|status|type|unset|user|username|value)"
)
_COUNT = re.compile(r"\d[\d,._]{0,12}[kKMB]?")
# Letters with digits or symbols, or a long jumble; but no path, file, call or name_like_this1.
_NO_WORD = re.compile(
    r"(?=.*[\d!#$%&*@^]|(?=.{12})(.*[a-z][A-Z]|.*-.*-))(?=.*[A-Za-z])"
    r"(?![a-z]+\d*(_[a-z]+\d*)+$|.*\.[a-z]{2,4}$)[^\s/=()]{6,}"
)
_LONGEST_JUDGED = 512
HINT = re.compile(r"(?i)pa[st]|pin|ps?w|secr|cred|auth|cook|key|token|conn|jwt|otp|sig|bear")


def is_secret(name: str, value: str, tie: Tie = Tie.ASSIGNED) -> bool:
    """Whether `value` is a secret when it follows a variable, option or label of this name."""
    secrecy, value = secrecy_of(name[-_LONGEST_JUDGED:]), value[:_LONGEST_JUDGED]
    if secrecy is Secrecy.ORDINARY or _is_harmless(name, value, tie):
        return False
    return secrecy + tie >= 3 or (secrecy + tie == 2 and bool(_NO_WORD.fullmatch(value)))


def _is_harmless(name: str, value: str, tie: Tie) -> bool:
    return bool(
        _HARMLESS.fullmatch(value)
        or (tie < Tie.ASSIGNED and _NEIGHBOUR.fullmatch(value))
        or (name.endswith(("token", "Token")) and _COUNT.fullmatch(value))
        or (name.upper() in ("PWD", "OLDPWD") and value.startswith(("/", "~")))
    )

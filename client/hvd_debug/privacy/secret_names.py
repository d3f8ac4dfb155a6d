"""Decides from its name whether a value is a secret.

Training code is full of tokens and keys that are none, so names are judged word by word.
"""

from __future__ import annotations

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential|authorization|cookie|webhook"
    r"|(api|access|auth|private)key|connectionstring|preconditiontransports"
)
_LAST_WORD = {"auth", "bearer", "creds", "dsn", "jwt", "pat", "pw", "sas", "sig"}
# A name that ends so says where a secret is kept or how it is used.
_SETTING = set(
    """
    backend budget count dim dir dropout enabled endpoint file format header helper ids index len
    length limit method mode name path prefix provider size sock timeout ttl type
    """.split()  # noqa: SIM905
)
_MODEL_TOKEN = set(
    """
    bos class cls end eos eot first image last mask max min new next num pad per sep special start
    stop unk
    """.split()  # noqa: SIM905
)
_SECRET_KEY = set(
    """
    access account admin api app auth aws client deploy encryption hmac licence license master
    openai private session shared signing ssh storage subscription wandb
    """.split()  # noqa: SIM905
)
# Switches, small numbers, references to a variable, the paths of key files, and our own mark.
_HARMLESS = re.compile(
    r"|(?i:true|false|yes|no|on|off|none|null|auto)|-?\d{1,4}(\.\d+)?|\*+|\[redacted\]"
    r"|\$[A-Z_]+|\$\{\w+\}|\{[\w.]*\}|%s|[~/][\w./-]*\.(json|pem|key|txt|ya?ml)"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=-]{16,}")


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, option or field of this name holds a secret."""
    sure = _names_a_secret(name)
    if sure is False or _HARMLESS.fullmatch(value):
        return False
    return sure or bool(_RANDOM.fullmatch(value))


def may_name_a_secret(name: str) -> bool:
    return _names_a_secret(name) is not False


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool | None:
    """None when only the value can tell, as for `key`."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _SETTING or name in ("PWD", "OLDPWD"):
        return False
    last, before = words[-1], set(words[-2:-1])
    if _ALWAYS.search("".join(words)) or last in _LAST_WORD or last == "pwd":
        return True
    is_variable = name.isupper()
    if last.endswith("token"):
        return None if before & _MODEL_TOKEN else True
    if last == "pass":
        return None if before & {"forward", "backward", "first", "second", "per"} else True
    if last in ("key", "keys"):
        return True if is_variable or before & _SECRET_KEY or name == "--key" else None
    if is_variable and {"token", "key"} & set(words):
        return None if last == "id" or set(words) & _MODEL_TOKEN else True
    return None if {"token", "tokens", "key", "signature"} & set(words) else False

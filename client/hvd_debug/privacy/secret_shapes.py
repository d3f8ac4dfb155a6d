"""Finds the secrets in a text that need no name: known tokens, and passwords in logins.

As in named_secrets.py, colour codes have been replaced by NUL characters.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from .named_secrets import MARK, Found

_TOKENS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        hf_[A-Za-z0-9]{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}
      | sk-(?=[\w-]{0,40}\d)[\w-]{20,} | [sr]k_live_\w{16,} | xox[abeprs]-[\w-]{10,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | ya29\.[\w-]{20,} | nvapi-[\w-]{30,}
      | pypi-AgE[\w-]{30,} | dapi[0-9a-f]{32} | wandb_v1_\w{30,}
      | (?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
      | (?<=Bearer[ ])[\w.~+/=-]{12,} | (?<=hooks\.slack\.com/services/)[\w/]{20,}
      | -----BEGIN[A-Z ]{0,30}PRIVATE[ ]KEY(?:[ ]BLOCK)?-----
        (?s:.*?)(?:-----END[A-Z ]{0,40}-----|\Z)
    )""",
    re.VERBOSE,
)
# A cheap test that spares most text the search above.
_TOKEN_HINT = re.compile(
    r"hf_|gh._|github_|glpat|sk-|k_live|xox|A[KS]IA|AIza|ya29|nvapi|pypi-|dapi|wandb_|eyJ|Bearer"
    r"|hooks\.|BEGIN"
)

# In these schemes a path may hold an "@", so `host:8080/a@b` is no user, password and host.
_HOST_PORT_AND_PATH = (
    r"(?:(?<=http://)|(?<=https://)|(?<=ssh://)|(?<=docker://)|(?<=hdfs://))"
    r"[^\s/:@]{1,256}:[1-9]\d{1,4}/"
)
# A long message may have been cut, with "…", before the URL's "@".
_URL_PASSWORD = re.compile(
    rf"""://(?!{_HOST_PORT_AND_PATH})[^\s/:@"']{{0,256}}:(?!\d+…)
    (?P<secret>[^\s"']{{1,256}}(?=@[\w\[…])|[^\s"'@/\]]{{1,256}}(?=…))""",
    re.VERBOSE,
)
_URL_TOKEN = re.compile(r"https?://(?P<secret>[\w.~%-]{16,256}):?@")
# Before a colon, these words are labels and no users: rank0:node1@..., mailto:alice@...
_LABEL = (
    r"(?i:(?:rank|proxy|worker|task|node|host|cuda|gpu)[_-]?\d*|mailto|from|to|cc|e?mail|ssh"
    r"|author|contact|debug|info|warning|error|password|secret)"
)
_LOGIN = re.compile(
    rf"""(?<![\w.\[/-])(?<!INFO:)(?<!DEBUG:)(?<!WARNING:)(?<!ERROR:)
    (?!{_LABEL}:)[A-Za-z_][\w.-]{{0,63}}\0*:
    (?![\d:.]{{1,7}}@|/)\0*(?P<secret>[^\s"':\[\]\0]{{3,128}})\0*@(?!sha\d+:)(?=[\w\[\0])""",
    re.VERBOSE,
)
# Programs whose password goes by a one-letter option, or by none.
_PROGRAM_ARGUMENT = re.compile(
    r"""\b(?:
        sshpass[ ]-p[ ]?
      | (?:docker|podman)[ ]login[ ](?:\S{1,80}[ ]){0,6}?-p[ ]?
      | mysql\w{0,5}[ ](?:\S{1,80}[ ]){0,8}?-p
      | redis-cli[ ](?:\S{1,80}[ ]){0,8}?-a[ ]
      | curl[ ](?:\S{1,200}[ ]){0,8}?(?:-u[ ]?|--user[ =])(?P<before_user>["'])?[^\s:]{1,80}:
      | wandb[ ]login[ ](?:--relogin[ ])?(?=\S*\d)
    )(?P<quote>["'])?
    (?P<secret>[^\s"'$-](?:[^"'\n]{0,256}(?=(?P=quote)|(?P=before_user))|[^\s"']*))""",
    re.VERBOSE,
)


def known_tokens(text: str, is_source: bool) -> Iterator[Found]:
    if _TOKEN_HINT.search(text):
        yield from (Found(*token.span()) for token in _TOKENS.finditer(text))


def url_passwords(text: str, is_source: bool) -> Iterator[Found]:
    return _secrets(_URL_PASSWORD, text if "://" in text else "")


def url_tokens(text: str, is_source: bool) -> Iterator[Found]:
    return _secrets(_URL_TOKEN, text if "@" in text else "")


def login_passwords(text: str, is_source: bool) -> Iterator[Found]:
    """The password in `user:password@host`, with no scheme before it."""
    return _secrets(_LOGIN, text if "@" in text else "")


def program_passwords(text: str, is_source: bool) -> Iterator[Found]:
    return _secrets(_PROGRAM_ARGUMENT, text if " " in text else "")


def _secrets(pattern: re.Pattern[str], text: str) -> Iterator[Found]:
    for match in pattern.finditer(text):
        if not match["secret"].strip("\0").startswith(MARK):
            yield Found(*match.span("secret"))

"""Replaces hosts, users, addresses and home folders with stand-ins, the same one each time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count

from ..errors import HvdDebugError
from .addresses import Addresses
from .literals import COMMON_WORDS, WORD_END, WORD_START, any_of

_HOST = r"[A-Za-z0-9][\w-]{0,62}(?:\.[A-Za-z0-9][\w-]{0,62}){0,8}"
_USER = r"[A-Za-z_][\w.-]{0,63}"
# One host, or Slurm's gpu[01-04,07].
_HOST_LIST_ITEM = re.compile(rf"({_HOST})(\[[\d,-]+\])?(?::\d+)*")
_HOST_VARIABLE = re.compile(
    r"(?i)(^|_)(host(name)?s?|node_?(name|list)|addr|cluster_name|no_proxy|nodes)$"
)
_USER_VARIABLE = re.compile(r"(?i)(^|_)(user(_?name)?|logname|account|entity|(author|ter)_name)$")
_HOST_OPTIONS = {"-H", "--hosts", "--host", "-host", "-hosts", "-w", "--nodelist"}
_HOST_OPTIONS |= {"--master_addr", "--master-addr", "--rdzv_endpoint", "--rdzv-endpoint"}

# Where text names a host: URLs, NCCL's and Open MPI's prefixes, Slurm's and mpirun's messages,
# torchrun's failure report, TF_CONFIG, and any name under a private domain.
_HOSTS_IN_TEXT = [
    re.compile(pattern.replace("HOST", f"({_HOST})"))
    for pattern in (
        r"://(?:[^\s/@]{0,300}@)?HOST",
        rf"{WORD_START}(?<![.-])HOST:\d+:\d+ \[\d+\] (?:NCCL|\S+ NCCL)",
        r"\[HOST:\d{4,7}(?::\d+)?\]",
        r"\[(?:mpiexec|proxy:[\d:]+)@HOST\]",
        r"(?:on node|on host|JOB \d+ ON|STEP [\d.]+ ON|running at|Local host:) +HOST",
        r"\b(?i:host(?:name)?) {0,12}[:=] ?HOST",
        r"srun: error: HOST: task",
        r"[\"']HOST:\d{4,5}[\"']",
        r"(?<![\w.-])((?:[a-z0-9-]{1,63}\.){1,8}(?:ec2\.internal|compute\.internal|cluster\.local))",
    )
]
_LOGIN = re.compile(
    rf"(?<![\w.+-])({_USER})@((?:[A-Za-z0-9-]{{1,63}}\.){{1,8}}[a-z]{{2,}})\b(?!\()"
)
_HOME = re.compile(rf"/(?:home\d?|homes|Users|users)/({_USER})")
_PUBLIC = re.compile(r"(^|\.)(github\.com|pytorch\.org|tensorflow\.org|nvidia\.com|open-mpi\.org)$")
_DOMAIN = r"(?:(?:\.[a-z][a-z0-9-]*){1,8}\.(?:[a-z]{2}|com|org|net|edu|gov|local|internal)\b)?"
# The pattern that finds the names takes some 200 bytes of memory for each character.
_MAX_NAME_CHARACTERS = 1 << 20
_STAND_IN = re.compile(r"(host|user)-\d+")


class Identities:
    """Call the `note` methods on all text first, and only then the `replace` methods."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {"host": {}, "user": {}}
        self._homes: dict[str, None] = {}
        self._addresses = Addresses()
        self._homes_replaced = False
        self._characters = 0

    def note_field(self, field: str, value: str) -> None:
        if field in self._names and value:
            self._note(field, value)

    def note_variable(self, name: str, value: str) -> None:
        if name == "HOME" and re.fullmatch(r"(/[^/]{1,255}){1,16}/?", value) and value != "/tmp":
            self._homes[value.rstrip("/")] = None
        elif _USER_VARIABLE.search(name) and re.fullmatch(r"[^\W\d][\w .-]+", value):
            self._note("user", value)
        elif _HOST_VARIABLE.search(name):
            self._note_host_list(value)
        self.note_text(value)

    def note_command(self, command: Sequence[str]) -> None:
        for previous, word in zip(["", *command], command):
            option, equals, value = word.partition("=")
            if previous in _HOST_OPTIONS:
                self._note_host_list(word)
            elif equals and option in _HOST_OPTIONS:
                self._note_host_list(value)
            self.note_text(word)

    def note_text(self, text: str) -> None:
        for user in _HOME.findall(text):
            self._note("user", user.rstrip("."))
        if ":" in text or " " in text or "." in text:
            for pattern in _HOSTS_IN_TEXT:
                for host in pattern.findall(text):
                    # "on node failure" and "[train.py:1234]" name no host.
                    is_file = re.search(r"\.(py|cc?|cpp|cu|h|hpp|go)$", host)
                    if not (host.isalpha() or is_file or _PUBLIC.search(host)):
                        self._note("host", host)
        if "@" in text:
            for user, host in _LOGIN.findall(text):
                if not _PUBLIC.search(host):
                    self._note("user", user)
                    self._note("host", host)

    def replace_field(self, field: str, value: str) -> str:
        """A field that holds just a host or a user gets its stand-in even if it is a plain word."""
        return self._stand_ins.get(field, {}).get(value) or self.replace(value)

    def replace_variable(self, name: str, value: str) -> str:
        if _USER_VARIABLE.search(name):
            return self.replace_field("user", value)
        if _HOST_VARIABLE.search(name):
            return self.replace_field("host", value)
        return self.replace(value, addresses="VERSION" not in name.upper())

    def replace(self, text: str, *, addresses: bool = True) -> str:
        if "/" in text:
            text = self._home_pattern.sub(self._home, text)
        text = self._name_pattern.sub(self._name, text)
        return self._addresses.replace(text) if addresses else text

    def removed(self) -> list[str]:
        counts = {
            f"{kind} name": len({new for old, new in table.items() if new != old})
            for kind, table in self._stand_ins.items()
        }
        phrases = [f"{n} {what}{'s' * (n > 1)}" for what, n in counts.items() if n]
        if addresses := len(self._addresses.replaced):
            phrases.append(f"{addresses} address{'es' * (addresses > 1)}")
        return phrases + ["home folders"] * self._homes_replaced

    def _note(self, kind: str, name: str) -> None:
        is_address = kind == "host" and re.fullmatch(r"[\d.]+|.*:.*", name)
        if not is_address and name.lower() not in ("localhost", "true", "false", "none"):
            self._characters += len(name[:255]) * (name[:255] not in self._names[kind])
            self._names[kind][name[:255]] = None
        if self._characters > _MAX_NAME_CHARACTERS:
            raise HvdDebugError(
                "There are too many host and user names to anonymize.", "Leave out --anonymize."
            )

    def _note_host_list(self, value: str) -> None:
        if re.fullmatch(r"[\w.,:\[\] -]+", value) and "::" not in value:
            for item in _HOST_LIST_ITEM.finditer(value):
                self._note("host", item[1] + (item[2] or ""))

    @cached_property
    def _stand_ins(self) -> dict[str, dict[str, str]]:
        tables = {}
        for kind, names in self._names.items():
            free = _unused(kind, names)
            tables[kind] = {n: n if _STAND_IN.fullmatch(n) else next(free) for n in names}
        for host, stand_in in list(tables["host"].items()):
            tables["host"].setdefault(host.partition(".")[0], stand_in)
        return tables

    @cached_property
    def _in_text(self) -> dict[str, str]:
        both = {**self._stand_ins["user"], **self._stand_ins["host"]}
        return {
            name: stand_in
            for name, stand_in in both.items()
            if len(name) > 1 and not name.isdigit() and name.lower() not in COMMON_WORDS
        }

    @cached_property
    def _name_pattern(self) -> re.Pattern[str]:
        return re.compile(f"{WORD_START}({any_of(self._in_text)}){WORD_END}{_DOMAIN}")

    def _name(self, match: re.Match[str]) -> str:
        is_file = match[0].endswith((".py", ".so", ".pt", ".gz", ".sh"))
        return self._in_text[match[1]] + (match[0][len(match[1]) :] if is_file else "")

    @cached_property
    def _home_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"(?<![\w.-]){any_of([*self._homes, '/root'])}(?![\w-])|{_HOME.pattern}")

    def _home(self, match: re.Match[str]) -> str:
        users = self._stand_ins["user"]
        owner = match[0].rpartition("/")[2]
        stand_in = users.get(owner.rstrip(".")) or next(iter(users.values()), "user-1")
        home = f"/home/{owner if _STAND_IN.fullmatch(owner) else stand_in}"
        self._homes_replaced |= home != match[0]
        return home


def _unused(kind: str, taken: dict[str, None]) -> Iterator[str]:
    return (name for number in count(1) if (name := f"{kind}-{number}") not in taken)

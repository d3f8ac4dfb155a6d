"""Replaces hosts, users, addresses and folders with stand-ins, the same one each time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import count, filterfalse, islice, product
from posixpath import dirname
from typing import Any

from ..columns import Column
from ..errors import HvdDebugError
from .addresses import Addresses
from .literals import AFTER_AN_ESCAPE, COMMON_WORDS, WORD_END, WORD_START, any_of
from .settings import HOST_OPTIONS

_RANGE = r"\[\d[\d,-]{0,4096}\]"
_LABEL = r"[A-Za-z0-9][\w-]{0,62}"
# One host, or Slurm's gpu[01-04,07].
_HOST = rf"{_LABEL}(?:{_RANGE}[\w-]{{0,20}}){{0,3}}(?:\.{_LABEL}){{0,8}}"
_HOST_RANGE = re.compile(rf"(?<![\w.-])[A-Za-z][\w-]{{0,62}}(?:{_RANGE}[\w-]{{0,20}}){{1,3}}")
_USER = r"[A-Za-z_][\w.-]{0,63}"
_HOST_VARIABLE = re.compile(
    r"(?i)(^|_)(host(name)?s?|node_?(name|list)|addr|cluster_name|no_proxy|nodes)$"
)
_USER_VARIABLE = re.compile(r"(?i)(^|_)(user(_?name)?|logname|account|entity|(author|ter)_name)$")


def _places(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern.replace("HOST", f"({_HOST})")) for pattern in patterns]


# Where any word is a host: the prefixes and messages of NCCL, MPI and Slurm.
_HOST_PLACES = _places(
    rf"{WORD_START}(?<![.-])HOST:\d+:\d+ \[\d+\] (?:NCCL|\S+ NCCL)",
    r"\[HOST:\d{4,7}(?::\d+)?\]",
    r"\[(?:mpiexec|proxy:[\d:]+)@HOST\]",
    r"(?:JOB \d+ ON|STEP [\d.]+ ON|RUNNING AT|Local host:|(?i:node_?list)[=:]|  host +:) *HOST",
    r"srun: error: HOST: task",
    r"on node HOST(?: exited| calling|\.?(?m:$))",
    r"(?:tcp|ssh)://(?:[^\s/@]{0,300}@)?HOST",
)
# Where a plain word may be none, as in "on node failure": URLs, prose and TF_CONFIG.
_LIKELY_HOST_PLACES = _places(
    r"://(?:[^\s/@]{0,300}@)?HOST",
    r"(?:on nodes?|on hosts?|running at) +HOST",
    r"\b(?i:host(?:name)?|nodes) {0,12}[:=] ?HOST",
    r"[\"']HOST:\d{4,5}[\"']",
)
# Files, modules and attributes have dots too. A host has a port, or ends in a top-level domain.
# Where that is also a word of code, as in self.encoder.net, it needs a hyphen or a numbered host.
_QUALIFIED = re.compile(
    r"(?<![\w.-])(?!self\.)(?=[a-z\d][a-z\d-]{0,62}\.)("
    r"(?:LABEL){1,8}(?:com|org|edu|gov|mil|lan|corp|intranet|localdomain)"
    r"|(?:LABEL){2,8}(?:internal|local|uk|de|fr|ch|jp|cn|kr|nl|se|fi|es|it|eu|ca|au|us|ru|br)"
    r"|(?=[a-z\d.]{1,200}-|[a-z]+\d+\.)(?:LABEL){2,8}(?:net|io|ai|cloud|cluster|hpc)"
    r"|(?:LABEL){2,8}[a-z]{2,20}(?=:\d{3,5}\b)"
    r"|LABEL(?:internal|local|net)(?=:\d\d|:/)"
    r")(?![\w(-]|\.\w)".replace("LABEL", r"[a-z\d][a-z\d-]{0,62}\.")
)
_SOURCE_FILE = re.compile(r"\.(py|cc?|cpp|cuh?|h|hpp|go)$")  # as in [train.py:1234]
_LOGIN = re.compile(
    rf"(?<![\w.+-])({_USER})@((?:[A-Za-z0-9-]{{1,63}}\.){{1,8}}[a-z]{{2,}})\b(?!\()"
)
_HOME = re.compile(rf"/(?:home\d?|homes|Users|users)/({_USER})")
_PUBLIC = re.compile(r"(^|\.)(github\.com|pytorch\.org|tensorflow\.org|nvidia\.com|open-mpi\.org)$")
_DOMAIN = r"(?:(?:\.[a-z][a-z0-9-]*){1,8}\.(?:[a-z]{2}|com|org|net|edu|gov|local|internal)\b)?"
# The pattern that finds the names takes some 200 bytes of memory for each character.
_MAX_NAME_CHARACTERS = 1 << 20
_MAX_RANGE = 1 << 15
_NO_NAMES = ("localhost", "true", "false", "none")
_PATH_START = rf"(?:(?<![\w.-])|(?<=-[A-Z])|{AFTER_AN_ESCAPE})"
_STAND_IN = re.compile(r"(host|user|/dir)-\d+")
# Folders that every machine has, and what follows a Python environment's own folder.
_SYSTEM = re.compile(r"/(usr|lib\d*|s?bin|etc|proc|sys|dev|dir-\d+)(/|$)")
_USUAL = re.compile(r"/(tmp|opt|var|run|mnt|scratch|data|home\d?|homes|[Uu]sers|root)?")
_BELOW_A_FOLDER = re.compile(r"/(lib\d*|s?bin|[\w-]+-packages)(/.*)?$|/[^/]+\.\w+$|/+$")


class Identities:
    """Finds the names in a snapshot's texts and gives each its stand-in."""

    def __init__(
        self, cleaned: list[tuple[Column, dict[Any, Any]]], versions: set[tuple[str, str]]
    ) -> None:
        """`cleaned` has each text with its secrets hidden. `versions` hold no addresses."""
        self._versions, self._addresses = versions, Addresses()
        self._names: dict[str, dict[str, None]] = {"host": {}, "user": {}, "/dir": {}}
        self._ranges: dict[str, None] = {}  # which may or may not be of hosts
        self._qualified: dict[str, None] = {}  # which may be known hosts' full names
        self._homes: set[str] = set()
        self._homes_replaced, self._characters = False, 0
        # Hosts are numbered as they are met, so the ranks' own come first.
        for column, changes in sorted(cleaned, key=lambda one: one[0].name not in ("host", "user")):
            for old, new in changes.items():
                if column.name == "command":  # even a value that is withheld may name a host
                    self._note_command(old)
                elif column.is_map:
                    self._note_variable(new[0], old[1])
                else:
                    self._note_field(column.name, new if isinstance(new, str) else "\n".join(new))
        self._stand_ins = self._numbered()

        both = {**self._stand_ins["user"], **self._stand_ins["host"]}
        self._in_text = {
            name: stand_in
            for name, stand_in in both.items()
            if len(name) > 1 and not name.isdigit() and name.lower() not in COMMON_WORDS
        }
        # A host called `atlas` is no part of `atlas_loss`. A user's name is one of `asmith_runs`.
        words = {host for host in self._stand_ins["host"] if host.isalpha()} & self._in_text.keys()
        names = rf"{any_of(self._in_text.keys() - words)}|(?<!_){any_of(words)}(?!_)"
        self._name_pattern = re.compile(f"{WORD_START}({names}){WORD_END}{_DOMAIN}")
        folders = any_of([*self._stand_ins["/dir"], *self._homes, "/root"])
        self._folder_pattern = re.compile(rf"{_PATH_START}{folders}(?![\w-])|{_HOME.pattern}")

    def replace(self, name: str, text: str) -> str:
        """A field or variable for a host or a user gets its stand-in even if it is a plain word."""
        hosts, users = self._stand_ins["host"], self._stand_ins["user"]
        is_version = "version" in name.lower() or (name, text) in self._versions
        if name == "function" and text.isidentifier():
            return text
        if _USER_VARIABLE.search(name) and text in users:
            return users[text]
        if _HOST_VARIABLE.search(name):
            text = hosts.get(text) or re.sub(_HOST, lambda host: hosts.get(host[0], host[0]), text)
        if "/" in text:
            text = self._folder_pattern.sub(self._folder, text)
        for pattern in _HOST_PLACES if ":" in text or " " in text else ():
            text = pattern.sub(self._host_in_its_place, text)
        text = self._name_pattern.sub(self._name, text)
        return text if is_version else self._addresses.replace(text)

    def removed(self) -> list[str]:
        hosts, users, folders = (
            len({new for old, new in table.items() if new != old})
            for table in self._stand_ins.values()
        )
        counts = [(hosts, "host name", "s"), (users, "user name", "s"), (folders, "folder", "s")]
        counts.append((len(self._addresses.replaced), "address", "es"))
        phrases = [f"{n} {noun}{plural if n > 1 else ''}" for n, noun, plural in counts if n]
        return [*phrases, "home folders"] if self._homes_replaced else phrases

    def _note_field(self, field: str, value: str) -> None:
        if field in ("host", "user") and value:
            self._note(field, value)
        elif field in ("file", "working_directory", "target", "log_name"):
            folders = {"working_directory": f"{value}/", "log_name": f"{dirname(value)}/"}
            self._note_folders(folders.get(field, value))
        self._note_text(value)

    def _note_command(self, command: Sequence[str]) -> None:
        for previous, word in zip(["", *command], command):
            option, _, value = word.rpartition("=")
            if HOST_OPTIONS.fullmatch(option or previous):
                self._note_host_list(value)
            self._note_variable(option, value)

    def _note_variable(self, name: str, value: str) -> None:
        if "/" in name:  # a script's path
            self._note_field("file", name)
        elif name == "HOME" and re.fullmatch(r"(/[^/]{1,255}){1,16}/?", value) and value != "/tmp":
            self._homes.add(value.rstrip("/"))
        elif _USER_VARIABLE.search(name) and re.fullmatch(r"[^\W\d][\w .-]+", value):
            self._note("user", value)
        elif _HOST_VARIABLE.search(name):
            self._note_host_list(value)
        for path in value.split(":"):
            self._note_folders(path)
        self._note_text(value)

    def _note_text(self, text: str) -> None:
        if text.isalnum():
            return
        text = re.sub(r"\\[nrt]", "\n", text)  # the n of a written-out \n starts no name
        self._qualified.update(dict.fromkeys(filter(_is_private, _QUALIFIED.findall(text))))
        self._ranges.update(dict.fromkeys(_HOST_RANGE.findall(text)))
        for user in _HOME.findall(text):
            self._note("user", user.rstrip("."))
        for pattern in _HOST_PLACES + _LIKELY_HOST_PLACES:
            for host in filter(_is_private, pattern.findall(text)):
                if pattern in _HOST_PLACES or not host.isalpha():
                    self._note("host", host)
        for user, host in _LOGIN.findall(text):
            if not _PUBLIC.search(host):
                self._note("user", user)
                self._note("host", host)

    def _note_host_list(self, value: str) -> None:
        if re.fullmatch(r"[\w.,:\[\] -]+", value) and "::" not in value:
            for host in re.findall(_HOST, value):
                self._note("host", host)

    def _note_folders(self, path: str) -> None:
        """Notes the folder of a file, or a folder itself, and every folder above it."""
        folder = _BELOW_A_FOLDER.sub("", path[:1024]) if re.match(r"/[^/]", path) else ""
        while not (_USUAL.fullmatch(folder or "/") or _SYSTEM.match(folder)):
            if not _HOME.fullmatch(folder) and not _STAND_IN.fullmatch(folder.rpartition("/")[2]):
                self._note("/dir", folder)
            folder = folder.rpartition("/")[0]

    def _note(self, kind: str, name: str) -> None:
        is_address = kind == "host" and re.fullmatch(r"[\d.]+|.*:.*", name)
        if not (is_address or name in self._names[kind] or name.lower() in _NO_NAMES):
            self._names[kind][name] = None
            self._characters += len(name)
        if self._characters > _MAX_NAME_CHARACTERS:
            problem = "There are too many host and user names to anonymize."
            raise HvdDebugError(problem, "Leave out --anonymize.")

    def _numbered(self) -> dict[str, dict[str, str]]:
        """For each kind of name, the stand-in of each. A host's names all get the same."""
        hosts = self._names["host"]
        # x[1-3] is arithmetic, unless its numbers are padded or one of them is a known host.
        known = {host.partition(".")[0] for host in hosts}
        for each in self._ranges:
            if re.search(r"[\[,]0\d+[,-]", each) or not known.isdisjoint(_expanded(each, 64)):
                self._note("host", each)
        for each in [host for host in hosts if "[" in host]:
            for host in filterfalse(known.__contains__, _expanded(each, _MAX_RANGE)):
                self._note("host", host)
        for each in self._qualified:
            if each.partition(".")[0] not in hosts:
                self._note("host", each)
        tables = {}
        for kind, names in self._names.items():
            free = filterfalse(names.__contains__, map(f"{kind}-{{}}".format, count(1)))
            kept = (name for name in names if name not in self._homes)
            tables[kind] = {one: one if _STAND_IN.fullmatch(one) else next(free) for one in kept}
        for host, stand_in in list(tables["host"].items()):
            tables["host"].setdefault(host.partition(".")[0], stand_in)
        for each in self._qualified:
            tables["host"].setdefault(each, tables["host"].get(each.partition(".")[0], each))
        return tables

    def _host_in_its_place(self, match: re.Match[str]) -> str:
        start, end = (at - match.start() for at in match.span(1))
        return match[0][:start] + self._stand_ins["host"].get(match[1], match[1]) + match[0][end:]

    def _name(self, match: re.Match[str]) -> str:
        is_file = match[0].endswith((".py", ".so", ".pt", ".gz", ".sh"))
        return self._in_text[match[1]] + (match[0][len(match[1]) :] if is_file else "")

    def _folder(self, match: re.Match[str]) -> str:
        if stand_in := self._stand_ins["/dir"].get(match[0]):
            return stand_in
        users, owner = self._stand_ins["user"], match[0].rpartition("/")[2]
        stand_in = users.get(owner.rstrip(".")) or next(iter(users.values()), "user-1")
        home = f"/home/{owner if _STAND_IN.fullmatch(owner) else stand_in}"
        self._homes_replaced |= home != match[0]
        return home


def _is_private(host: str) -> bool:
    return not (_SOURCE_FILE.search(host) or _PUBLIC.search(host))


def _expanded(hosts: str, most: int) -> Iterator[str]:
    """gpu[01-02,07] gives gpu01, gpu02 and gpu07."""
    parts = re.split(r"\[(.*?)\]", hosts)
    choices = [list(islice(_numbers(p), most)) if n % 2 else [p] for n, p in enumerate(parts)]
    return islice(map("".join, product(*choices)), most)


def _numbers(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))

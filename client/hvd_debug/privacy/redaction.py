"""Cleans a snapshot or a verdict in two passes: find what is private, then replace it all over."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache, partial
from typing import Any

from hvd_debug_proto.parts import key_of, keys
from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..verdict import Verdict
from .fields import Column, columns
from .identities import Identities
from .secrets import Secrets, secrets_in

# Fields that hold only our own words, which the diagnosis and the reports compare.
_VOCABULARY = {"library", "started", "state", "what", "taken_at"}
_VOCABULARY |= {"status", "kind", "activity", "confidence", "libraries", "backend"}


@dataclass(frozen=True)
class Redacted:
    snapshot: Snapshot
    removed: list[str]  # phrases for the user; never the values


def redact(snapshot: Snapshot, *, anonymize: bool = False) -> Redacted:
    """A copy without secrets and, with `anonymize`, without hosts, users, addresses and homes."""
    cleaner = _Cleaner(anonymize)
    copy = cleaner.clean_snapshot(snapshot)
    return Redacted(copy, cleaner.removed())


def redact_verdict(verdict: Verdict, *, anonymize: bool = False) -> tuple[Verdict, list[str]]:
    """The same for a verdict that rests on no snapshot, and what was removed from it."""
    cleaner = _Cleaner(anonymize)
    found = _rewritten(verdict, "", cleaner.find)
    cleaner.finish_finding()
    return _rewritten(found, "", cleaner.replace), cleaner.removed()


class _Cleaner:
    def __init__(self, anonymize: bool) -> None:
        # Also hide our own environment's secrets: a log or an unreadable rank shows none, and
        # the job's environment is often the same as ours.
        self._secrets = Secrets(secrets_in(os.environ))
        self._identities = Identities() if anonymize else None
        self._hide_copies: Callable[[str], str] = str
        self._keys: set[str] = set()
        self._versions: set[tuple[str, str]] = set()
        self.find = lru_cache(maxsize=None)(self._find)
        self.replace = lru_cache(maxsize=None)(self._replace)

    def clean_snapshot(self, original: Snapshot) -> Snapshot:
        snapshot = Snapshot()
        snapshot.CopyFrom(original)
        snapshot.DiscardUnknownFields()  # type: ignore[attr-defined,unused-ignore]
        for report in snapshot.reports:
            if report.HasField("parts"):
                snapshot.parts.MergeFrom(report.parts)
                report.ClearField("parts")
        self._keys = set(keys(snapshot.parts))
        # These tables map packages and files to versions and checksums, and are no environments.
        tables = {key for report in snapshot.reports for key in (report.versions, report.scripts)}
        for key in tables & set(snapshot.parts.variables):
            self._versions.update(snapshot.parts.variables[key].values.items())
        before = _digests(snapshot.parts)

        texts = [column for column in columns([snapshot]) if column.name not in _VOCABULARY]
        # Hosts are numbered as they are met, so the ranks' own come first.
        texts.sort(key=lambda column: column.name not in ("host", "user"))
        for column in texts:
            column.rewrite(self._finder(column))
        self.finish_finding()
        for column in texts:
            column.rewrite(self._replacer(column))
        _rekey(snapshot.parts, before, texts)
        return snapshot

    def finish_finding(self) -> None:
        self._hide_copies = self._secrets.copy_hider()

    def removed(self) -> list[str]:
        secrets = [self._hide_copies(phrase) for phrase in self._secrets.removed()]
        return secrets + (self._identities.removed() if self._identities else [])

    def _finder(self, column: Column) -> Callable[[Any], Any]:
        if column.is_map:
            return self._find_in_variable
        if column.is_list and column.name == "command":
            return self._find_in_command
        if column.is_list and column.name == "context":
            return self._find_in_source
        return _each(column, self.find)

    def _replacer(self, column: Column) -> Callable[[Any], Any]:
        return self._replace_in_variable if column.is_map else _each(column, self.replace)

    def _find(self, field: str, text: str) -> str:
        if text in self._keys:
            return text
        text = self._secrets.hide_in_text(text, is_source=field == "source")
        if self._identities:
            self._identities.note_field(field, text)
            self._identities.note_text(text)
        return text

    def _find_in_source(self, lines: tuple[str, ...]) -> tuple[str, ...]:
        """Search the lines as one text, since a statement can span several."""
        return tuple(self.find("source", "\n".join(lines)).split("\n")) if lines else lines

    def _find_in_variable(self, variable: tuple[str, str]) -> tuple[str, str]:
        if variable in self._versions:  # "secretstorage" is a package, and "3.3.3" no secret
            return variable[0], self.find("", variable[1])
        name, value = variable[0], self._secrets.hide_in_variable(*variable)
        if self._identities:
            self._identities.note_variable(name, value)
        return name, value

    def _find_in_command(self, command: tuple[str, ...]) -> tuple[str, ...]:
        command = self._secrets.hide_in_command(command)
        if self._identities:
            self._identities.note_command(command)
        return command

    def _replace(self, field: str, text: str) -> str:
        if text in self._keys:
            return text
        text = self._hide_copies(text)
        if not self._identities:
            return text
        if field.endswith("version"):
            return self._identities.replace(text, addresses=False)
        return self._identities.replace_field(field, text)

    def _replace_in_variable(self, variable: tuple[str, str]) -> tuple[str, str]:
        name, value = variable
        if variable in self._versions:
            return self.replace("", name) if "/" in name else name, self.replace("version", value)
        value = self._hide_copies(value)
        if self._identities:
            value = self._identities.replace_variable(name, value)
        return self.replace("", name), value


def _each(column: Column, change: Callable[[str, str], str]) -> Callable[[Any], Any]:
    one = partial(change, column.name)
    return (lambda texts: tuple(map(one, texts))) if column.is_list else one


def _digests(parts: Parts) -> dict[tuple[str, str], str]:
    return {
        (field.name, key): key_of(table[key])
        for field, table in parts.ListFields()
        for key in table
    }


def _rekey(parts: Parts, before: dict[tuple[str, str], str], texts: list[Column]) -> None:
    """Renames the parts that changed: a hash of the old content would let one guess a password."""
    renamed = {}
    for (name, key), digest in _digests(parts).items():
        if digest not in (before[name, key], key):
            table = getattr(parts, name)
            body = table[key].SerializeToString()
            del table[key]
            table[digest].ParseFromString(body)
            renamed[key] = digest
    if renamed:
        for column in texts:
            if not column.is_map:
                column.rewrite(_each(column, lambda _, text: renamed.get(text, text)))


def _rewritten(value: Any, field: str, change: Callable[[str, str], str]) -> Any:
    """A copy of a dataclass with every string in it changed."""
    if isinstance(value, str):
        return value if field in _VOCABULARY else change(field, value)
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_rewritten(item, field, change) for item in value]
    if isinstance(value, dict):
        return {key: _rewritten(item, field, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in fields(value)]
        return replace(value, **{n: _rewritten(getattr(value, n), n, change) for n in names})
    return value

"""Cleans a snapshot in place: first finds what is private, and then replaces it all over."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from hvd_debug_proto.parts import key_of, keys
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from ..columns import Column, columns, is_map
from .identities import Identities
from .marks import MARK, MARK_START, numbered, with_digest
from .secrets import Secrets, secrets_in

# Fields that hold only our own words, which the diagnosis compares.
_VOCABULARY = {"library", "libraries", "backend", "started", "state", "what", "taken_at"}
# Ranks are matched by these. Two names that differ must still do so once a key in them is hidden.
_NAMES = {"name", "names", "operation", "operations", "file", "function", "host", "job"}
# Programs draw these at random, and they open nothing.
_IDS = {"host", "id", "group", "uuid"}
_OUTPUT = {"output_head", "output_tail"}
_MESSAGES = {"message", "error", "unread_error", "source", "context", "traceback", "text"}
# Source in a traceback. The line that names its file may have been cut off.
_QUOTED_LINES = re.compile(r'(?m)(?:^ {4}(?! *File ").*\n?)+')

_Changes = dict[Any, Any]  # what each value of a column has become so far


def redact(snapshot: Snapshot, *, anonymize: bool = False) -> list[str]:
    """Removes secrets and, with `anonymize`, hosts, users, addresses and folders.

    Returns phrases that tell the user what was removed.
    """
    return _Cleaner(snapshot, anonymize).clean(salt=None)


def for_another_host(snapshot: Snapshot, salt: str) -> Snapshot:
    """Cleans it for the host that gathers the job, which can compare values hidden with one salt.

    The names of operations and files stay, as that host matches them with its own ranks'.
    """
    _Cleaner(snapshot, anonymize=False).clean(salt)
    return snapshot


def redact_command(command: Iterable[str]) -> list[str]:
    redact(snapshot := Snapshot(job=Job(command=command)))
    return list(snapshot.job.command)


class _Cleaner:
    def __init__(self, snapshot: Snapshot, anonymize: bool) -> None:
        snapshot.DiscardUnknownFields()  # type: ignore[attr-defined,unused-ignore]
        for report in snapshot.reports:
            if report.HasField("parts"):
                snapshot.parts.MergeFrom(report.parts)
                report.ClearField("parts")
        self._snapshot = snapshot
        found = columns(snapshot, Field.TYPE_STRING)
        self._columns = [one for one in found if not is_map(one.path[-1].containing_type)]
        # Hosts are numbered as they are met, so the ranks' own come first.
        self._columns.sort(key=lambda column: column.name not in ("host", "user"))
        # These tables map packages and files to versions and checksums, and are no environments.
        tables = snapshot.parts.variables
        used = [key for one in found if one.name in ("versions", "scripts") for key in one.values]
        self._versions = {pair for k in used if k in tables for pair in tables[k].values.items()}
        # Also hide our own environment's secrets: a log or an unreadable rank shows none, and
        # the job's environment is often the same as ours.
        self._secrets = Secrets(secrets_in(os.environ))
        self._identities = Identities() if anonymize else None

    def clean(self, salt: str | None) -> list[str]:
        left_alone = _VOCABULARY if salt is None else _VOCABULARY | _NAMES
        part_keys = set(keys(self._snapshot.parts))
        cleaned = [
            (
                column,
                {old: self._find(column, old) for old in column.values if old not in part_keys},
            )
            for column in self._columns
            if column.name not in left_alone
        ]
        for column, changes in cleaned:
            if column.name in _NAMES:  # what is shown as a name is no secret in the output
                self._secrets.withheld -= changes.keys()
        for column, changes in cleaned:
            _change_texts(column, changes, self._hide_copies)
        _tell_marks_apart(cleaned, salt)
        for column, changes in cleaned:
            if column.is_map and salt is None:
                changes.update((old, self._finish_variable(new)) for old, new in changes.items())
            elif self._identities:
                _change_texts(column, changes, self._identities.replace_field)
            column.rewrite(self._snapshot, changes)
        self._rekey()
        phrases = [self._secrets.hide_copies(phrase) for phrase in self._secrets.removed()]
        return phrases + (self._identities.removed() if self._identities else [])

    def _find(self, column: Column, value: Any) -> Any:
        if isinstance(value, str):
            return self._find_in_text(column.name, value)
        if column.is_map:
            return value[0], self._find_in_variable(*value)
        if column.name == "command":
            if self._identities:
                self._identities.note_command(value)
            return self._secrets.hide_in_command(value)
        # A statement or a traceback spans lines, so they are searched as one text.
        is_source = column.path[-1].containing_type.name == "Frame"
        text = self._find_in_text("source" if is_source else column.name, "\n".join(value))
        if not is_source:
            text = _QUOTED_LINES.sub(lambda code: self._find_in_text("source", code[0]), text)
        return tuple(text.split("\n"))

    def _find_in_text(self, field: str, text: str) -> str:
        if field in _IDS:
            self._secrets.note_public(text)
        text = self._secrets.hide_in_text(text, is_source=field == "source")
        if self._identities:
            self._identities.note_field(field, text)
        return text

    def _find_in_variable(self, name: str, value: str) -> str:
        if (name, value) in self._versions:
            # A script's second checksum covers its strings, so it would confirm a guessed password.
            code, _, whole = value.partition("/") if "/" in name else (value, "", "")
            return f"{code}/{MARK}" if whole.isalnum() else self._find_in_text("id", value)
        if self._identities:  # even a value that is withheld may name a user or a host
            self._identities.note_variable(name, value)
        return self._secrets.hide_in_variable(name, value)

    def _hide_copies(self, field: str, text: str) -> str:
        text = self._secrets.hide_copies(text)
        if field in _OUTPUT or field in _MESSAGES:
            # The diagnosis reads the words of a message, so `--mode timeout` must not hide one.
            return self._secrets.hide_withheld(text, plain_words=field in _OUTPUT)
        return text

    def _finish_variable(self, variable: tuple[str, str]) -> tuple[str, str]:
        name, value = variable
        if self._identities:
            value = self._identities.replace_variable(name, value, variable in self._versions)
        if "/" in name:  # a script's path
            name = self._secrets.hide_copies(self._find_in_text("file", name))
            name = self._identities.replace_field("file", name) if self._identities else name
        return name, value

    def _rekey(self) -> None:
        """Renames the parts that changed: a hash of the old content would confirm a guess at it."""
        renamed = {}
        for _, table in self._snapshot.parts.ListFields():
            for key in list(table):
                if (digest := key_of(table[key])) != key:
                    body, renamed[key] = table[key].SerializeToString(), digest
                    del table[key]
                    table[digest].ParseFromString(body)
        for column in self._columns:
            column.rewrite(self._snapshot, {k: renamed[k] for k in column.values.keys() & renamed})


def _change_texts(column: Column, changes: _Changes, change: Callable[[str, str], str]) -> None:
    """`change` gets the field's name and each string. Of a map it gets only the values."""
    one, has_pairs = partial(change, column.name), column.is_map
    for old, new in changes.items():
        if has_pairs:
            changes[old] = new[0], one(new[1])
        else:
            changes[old] = one(new) if isinstance(new, str) else tuple(map(one, new))


def _tell_marks_apart(cleaned: list[tuple[Column, _Changes]], salt: str | None) -> None:
    """Makes the marks in variables, arguments and names show whether ranks differ in them."""
    # For each marked text: the label of those that it is compared with, and where it stands.
    marked: list[tuple[Hashable, _Changes, Any, int | None]] = []
    for column, changes in cleaned:
        if column.is_map:
            marked += [(o[0], changes, o, 1) for o, new in changes.items() if MARK_START in new[1]]
        elif column.name in _NAMES:
            marked += [(None, changes, o, None) for o, new in changes.items() if MARK_START in new]
        elif column.name == "command":
            for old, new in changes.items():
                # Compare arguments in one place of commands that have the same options.
                options = hash(tuple(word.partition(MARK_START)[0] for word in new))
                places = (at for at, word in enumerate(new) if MARK_START in word)
                marked += [((options, at), changes, old, at) for at in places]
    texts = [
        (label, old, changes[old]) if at is None else (label, old[at], changes[old][at])
        for label, changes, old, at in marked
    ]
    told = numbered(texts) if salt is None else [with_digest(salt, *one[1:]) for one in texts]
    for (_, changes, old, at), text in zip(marked, told):
        new = changes[old]
        changes[old] = text if at is None else (*new[:at], text, *new[at + 1 :])

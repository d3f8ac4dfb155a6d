"""Cleans a snapshot in place: first finds what is private, and then replaces it all over."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from hvd_debug_proto.parts import key_of, keys
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from ..columns import Column, columns, is_map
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

# Given a label, the original and the marked form of each text, returns their final forms.
_Marker = Callable[[list[tuple[Hashable, str, str]]], list[str]]


def redact(snapshot: Snapshot, *, anonymize: bool = False) -> list[str]:
    """Removes secrets and, with `anonymize`, hosts, users, addresses and folders.

    Returns phrases that tell the user what was removed.
    """
    cleaner = _Cleaner(snapshot, _VOCABULARY)
    if anonymize:
        from .identities import Identities  # slow to load

        identities = Identities(cleaner.cleaned, cleaner.versions)
    cleaner.hide_copies(numbered)
    if anonymize:
        cleaner.change_texts(identities.replace)
    return cleaner.save() + (identities.removed() if anonymize else [])


def for_another_host(snapshot: Snapshot, salt: str) -> Snapshot:
    """Cleans it for the host that gathers the job, which can compare values hidden with one salt.

    The names of operations and files stay, as that host matches them with its own ranks'.
    """
    cleaner = _Cleaner(snapshot, _VOCABULARY | _NAMES)
    cleaner.hide_copies(lambda texts: [with_digest(salt, old, new) for _, old, new in texts])
    cleaner.save()
    return snapshot


def redact_command(command: Iterable[str]) -> list[str]:
    redact(snapshot := Snapshot(job=Job(command=command)))
    return list(snapshot.job.command)


class _Cleaner:
    """Begins by hiding each secret where it is recognised. Only `save` changes the texts."""

    def __init__(self, snapshot: Snapshot, left_alone: set[str]) -> None:
        snapshot.DiscardUnknownFields()  # type: ignore[attr-defined,unused-ignore]
        for report in snapshot.reports:
            if report.HasField("parts"):
                snapshot.parts.MergeFrom(report.parts)
                report.ClearField("parts")
        self._snapshot, self._cleans_names = snapshot, "file" not in left_alone
        found = columns(snapshot, Field.TYPE_STRING)
        # These tables map packages and files to versions and checksums, and are no environments.
        tables = snapshot.parts.variables
        used = [key for one in found if one.name in ("versions", "scripts") for key in one.values]
        self.versions = {pair for k in used if k in tables for pair in tables[k].values.items()}
        # Also hide our own environment's secrets: a log or an unreadable rank shows none, and
        # the job's environment is often the same as ours.
        self._secrets = Secrets(secrets_in(os.environ))
        part_keys = set(keys(snapshot.parts))
        # For each column, what each of its values has become so far.
        self.cleaned = [
            (one, {old: self._find(one, old) for old in one.values if old not in part_keys})
            for one in found
            if one.name not in left_alone and not is_map(one.path[-1].containing_type)
        ]

    def hide_copies(self, marker: _Marker) -> None:
        for column, changes in self.cleaned:
            if column.name in _NAMES:  # what is shown as a name is no secret in the output
                self._secrets.withheld -= changes.keys()
        self.change_texts(self._without_copies)
        self._tell_marks_apart(marker)

    def change_texts(self, change: Callable[[str, str], str]) -> None:
        """`change` gets each string with the name of its field, or of its variable."""
        for column, changes in self.cleaned:
            field, has_pairs = column.name, column.is_map
            for old, new in changes.items():
                if isinstance(new, str):
                    changes[old] = change(field, new)
                elif has_pairs:
                    changes[old] = self._script(new[0], change), change(*new)
                else:
                    changes[old] = tuple(change(field, text) for text in new)

    def save(self) -> list[str]:
        """Also renames the parts that changed: a hash of the old content would confirm a guess."""
        for column, changes in self.cleaned:
            column.rewrite(self._snapshot, changes)
        renamed = {}
        for _, table in self._snapshot.parts.ListFields():
            for key in list(table):
                if (digest := key_of(table[key])) != key:
                    body, renamed[key] = table[key].SerializeToString(), digest
                    del table[key]
                    table[digest].ParseFromString(body)
        for column, _ in self.cleaned:
            column.rewrite(self._snapshot, {k: renamed[k] for k in column.values.keys() & renamed})
        return [self._secrets.hide_copies(phrase) for phrase in self._secrets.removed()]

    def _find(self, column: Column, value: Any) -> Any:
        if isinstance(value, str):
            return self._find_in_text(column.name, value)
        if column.is_map:
            return self._script(value[0], self._find_in_text), self._find_in_variable(*value)
        if column.name == "command":
            return self._secrets.hide_in_command(value)
        # A statement or a traceback spans lines, so they are searched as one text.
        is_source = column.path[-1].containing_type.name == "Frame"
        text = self._secrets.hide_in_text("\n".join(value), is_source=is_source)
        if not is_source:
            text = _QUOTED_LINES.sub(lambda code: self._find_in_text("source", code[0]), text)
        return tuple(text.split("\n"))

    def _find_in_text(self, field: str, text: str) -> str:
        if field in _IDS:
            self._secrets.note_public(text)
        return self._secrets.hide_in_text(text, is_source=field == "source")

    def _find_in_variable(self, name: str, value: str) -> str:
        if (name, value) not in self.versions:
            return self._secrets.hide_in_variable(name, value)
        # A script's second checksum covers its strings, so it would confirm a guessed password.
        code, _, whole = value.partition("/") if "/" in name else (value, "", "")
        return f"{code}/{MARK}" if whole.isalnum() else self._find_in_text("id", value)

    def _script(self, name: str, change: Callable[[str, str], str]) -> str:
        """A name in a table stays, unless it is a script's path."""
        return change("file", name) if self._cleans_names and "/" in name else name

    def _without_copies(self, field: str, text: str) -> str:
        text = self._secrets.hide_copies(text)
        if field in _OUTPUT or field in _MESSAGES:
            # The diagnosis reads the words of a message, so `--mode timeout` must not hide one.
            return self._secrets.hide_withheld(text, plain_words=field in _OUTPUT)
        return text

    def _tell_marks_apart(self, marker: _Marker) -> None:
        """Makes the marks in variables, arguments and names show whether ranks differ in them."""
        # For each marked text: the label of those that it is compared with, and where it stands.
        marked: list[tuple[Hashable, dict[Any, Any], Any, int | None]] = []
        for column, changes in self.cleaned:
            if column.is_map:
                marked += [(o[0], changes, o, 1) for o in changes if MARK_START in changes[o][1]]
            elif column.name in _NAMES:
                marked += [(None, changes, o, None) for o in changes if MARK_START in changes[o]]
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
        for (_, changes, old, at), text in zip(marked, marker(texts)):
            new = changes[old]
            changes[old] = text if at is None else (*new[:at], text, *new[at + 1 :])

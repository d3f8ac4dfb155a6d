"""The user's secret key, by which hosts that share a home folder prove that they are the job's."""

from __future__ import annotations

import hmac
import os
from contextlib import suppress

from ..inrank.variables import KEY_FILE

_DEFAULT = "~/.hvd-debug-key"
_MAX_BYTES = 4096


def path() -> str:
    return os.environ.get(KEY_FILE) or os.path.expanduser(_DEFAULT)


def read() -> bytes:
    """Raises OSError, or ValueError for a key that is no secret."""
    with open(path(), "rb") as file:
        key, mode = file.read(_MAX_BYTES), os.fstat(file.fileno()).st_mode
    if len(key) < 16 or mode & 0o007:
        raise ValueError(f"The key {path()} is under 16 bytes, or open to others.")
    return key


def create() -> None:
    """Makes the default key, unless it is there. It appears whole, even to another host."""
    import tempfile  # not at the top: it would add half a megabyte to every sidecar

    if not (os.environ.get(KEY_FILE) or os.path.exists(path())):
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=os.path.dirname(path())) as draft:
            draft.write(os.urandom(32))
            draft.flush()
            os.link(draft.name, path())


def proof_for(certificate: str) -> str:
    """A token that is good at the port with this certificate alone. Empty without a key."""
    try:
        return hmac.new(read(), certificate.encode(), "sha256").hexdigest()
    except (OSError, ValueError):
        return ""

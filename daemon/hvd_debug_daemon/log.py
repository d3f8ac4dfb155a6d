"""Sets up our own log. It is off unless the user gives --verbose or sets HVD_DEBUG_LOG."""

from __future__ import annotations

import logging
import os

from .inrank.runtime_dir import log_file
from .inrank.variables import LOG

_PACKAGES = ("hvd_debug", "hvd_debug_daemon")
_FORMAT = "%(asctime)s hvd-debug[%(process)d] %(levelname)s %(name)s: %(message)s"


def start(role: str) -> None:
    """Logs to a file of this process's own in HVD_DEBUG_LOG, if that is set. Raises OSError.

    A forked process calls this again, and so leaves its parent's file.
    """
    logging.raiseExceptions = False  # a full disk must not put tracebacks in the job's output
    for name in _PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers = [h for h in logger.handlers if not isinstance(h, logging.FileHandler)]
        logger.addHandler(logging.NullHandler())
    if folder := os.environ.get(LOG):
        os.makedirs(folder, exist_ok=True)
        _add(logging.FileHandler(log_file(folder, role), encoding="utf-8"))


def to_stderr() -> None:
    _add(logging.StreamHandler())


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter(_FORMAT))
    for name in _PACKAGES:
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(logging.DEBUG)

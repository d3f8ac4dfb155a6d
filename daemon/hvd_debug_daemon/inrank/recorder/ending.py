"""Writes down why the interpreter is exiting, before anything that can hang on the way out.

Python first calls `threading._shutdown`, then the `atexit` handlers (Horovod's shutdown), and
last the C ones (mpi4py's MPI_Finalize). By the first of these an uncaught exception is in
`sys.last_value`, so `sys.excepthook` stays the job's own.

Nothing is imported here once the exit has begun: the job's daemon threads still run, and would
see `sys.modules` change.
"""

from __future__ import annotations

import atexit
import sys
from _frozen_importlib_external import SourceFileLoader
from _thread import get_ident
from posix import getpid
from time import monotonic

from ..isolation import HIDDEN_FILE
from . import files, native, session, sites, when_imported
from .job_errors import interrupted_us
from .wrapping import replace, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

MAX_FRAMES = 100
# Of a long message both ends are kept, since TensorFlow puts the real error after a stack.
MESSAGE_START, MESSAGE_END = 1000, 3000

_hooked = False
_file = ""
_pid = 0
_main_thread = 0
_written = False
_exit: dict[str, Any] = {}  # the last call of sys.exit(), which the program may have caught


def watch(folder: str) -> None:
    global _hooked, _file, _pid, _main_thread, _written, _exit
    _pid, _main_thread, _written, _exit = getpid(), get_ident(), False, {}
    _file = files.path_of(folder, files.ENDING)
    files.begin(folder)
    if _hooked:
        return
    _hooked = True
    sys.exit = native.as_built_in(wrap(sys.exit, lambda call: _note_exit(call.argument(0, ""))))
    quitter = getattr(sys.modules.get("_sitebuiltins"), "Quitter", object)
    replace(quitter, "__call__", wrap, lambda call: _note_exit(call.argument(1, "code")))
    atexit.register(session.guarded, _write_ending, True)
    when_imported("threading", "ending.watch_shutdown")


def watch_shutdown(threading: Any) -> None:
    # A main thread that merely returned may have left the work to other threads.
    before, after = (lambda _: _write_ending(even_if_normal=False)), (lambda _: _write_ending(True))
    replace(threading, "_shutdown", wrap, before, after)


def _note_exit(status: object) -> None:
    global _exit
    if get_ident() != _main_thread:
        return
    code = status if isinstance(status, int) else int(status is not None)
    ending = _here(code)
    if isinstance(status, str) and "exception" not in ending:
        ending["message"] = _shorten(status)
    _exit = {**ending, "at": monotonic()}


def leaving(code: int | None) -> None:
    """The rank is leaving the job by a library's call, such as MPI_Abort or MPI_Finalize."""
    if not _written:
        _write({**_here(code), **_uncaught()}, orderly=code is None)


def staying(_call: object) -> None:
    """The call announced by `leaving` returned."""
    if not _written and getpid() == _pid:
        files.remove(_file)


def _here(code: int | None) -> dict[str, Any]:
    """Describes an exit from here. A failure inside an `except` block gets that exception."""
    frames: list[list[object]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frames.append(sites.describe(frame))
        frame = frame.f_back
    ending = {
        "exit_code": None if code is None else int.__and__(code, 0xFF),
        "frames": frames[::-1],
    }
    handled = sys.exc_info()[1]
    if code != 0 and isinstance(handled, Exception):
        ending.update(_describe(handled))
    return ending


def _uncaught() -> dict[str, Any]:
    """The uncaught exception, if any. Test runners and consoles set `sys.last_value` too."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error is None or traceback is None or traceback.tb_frame.f_back is not None:
        return {}
    if traceback.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return {}
    return _describe(error)


def _describe(error: BaseException) -> dict[str, Any]:
    frames = []
    traceback = error.__traceback__
    while traceback is not None:
        frames.append(sites.describe(traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    code = getattr(type(error).__str__, "__code__", None)
    is_the_users = code is not None and sites.is_own(code.co_filename)
    # Python has just shown an uncaught exception. Any other's `__str__` a plain run may never call.
    may_ask = not is_the_users or error is getattr(sys, "last_value", None)
    try:
        message = _shorten(str(error) if may_ask else BaseException.__str__(error))
    except Exception as problem:  # the error's own __str__ is broken
        if interrupted_us(problem):
            raise
        message = ""
    return {"exception": type(error).__name__, "message": message, "frames": frames}


def _shorten(text: str) -> str:
    """Cuts at white space where it can, so that no half of a secret escapes redaction."""
    if len(text) <= MESSAGE_START + MESSAGE_END:
        return str.__str__(text)  # a subclass would be written with its own repr
    start, end = text[:MESSAGE_START], text[-MESSAGE_END:]
    start = start.rpartition("\n")[0] or start.rpartition(" ")[0] or start
    end = end.partition("\n")[2] or end.partition(" ")[2] or end
    return f"{start}\n…\n{end}"


def _ran_on_after_exit() -> bool:
    """Whether the program caught its last `sys.exit`.

    The outermost frame would tell, but holding a frame changes the order in which Python closes
    the job's files.
    """
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    if main.get("__spec__") is None and isinstance(main.get("__loader__"), SourceFileLoader):
        return "__file__" not in main  # Python deletes this once a script has run to its end
    ring = session.current()
    return ring is not None and ring.last_began() > _exit["at"]


def _write_ending(even_if_normal: bool) -> None:
    global _written
    if _written or getpid() != _pid:
        return
    ending = _uncaught() or ({} if not _exit or _ran_on_after_exit() else _exit)
    if ending or even_if_normal:
        _written = True
        _write(ending, orderly=True)


def _write(ending: dict[str, Any], orderly: bool) -> None:
    if getpid() != _pid:
        return
    frames = [frame for frame in ending.get("frames", []) if frame[0] != HIDDEN_FILE][-MAX_FRAMES:]
    written = {**ending, "frames": frames, "orderly": orderly, "at": monotonic()}
    files.write(_file, ascii(written).encode())

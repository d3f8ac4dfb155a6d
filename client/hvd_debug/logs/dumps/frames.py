"""Tells the user's frames from a library's in a dump, where only the file's name is known."""

from __future__ import annotations

import re

from hvd_debug_proto.report_pb2 import Frame

from ..tracebacks import LIBRARY_FILE

# py-spy cuts a path down to its package. The rules know libraries by their whole paths.
_PACKAGE = re.compile(
    r"(?:torch|horovod|mpi4py|tensorflow|keras|jax|numpy|deepspeed|accelerate|transformers"
    r"|(?:pytorch_)?lightning|ray|tqdm)/"
)
_STANDARD = re.compile(
    r"(?:threading|queue|selectors|subprocess|socket|ssl|runpy|contextlib)\.py"
    r"|(?:multiprocessing|concurrent|asyncio|http)/"
)


def python_frame(file: str, line: int, function: str) -> Frame:
    if _PACKAGE.match(file):
        file = f"…/site-packages/{file}"
    elif _STANDARD.match(file):
        file = f"…/lib/python3/{file}"
    return Frame(file=file, line=line, function=function, own=not LIBRARY_FILE.search(file))

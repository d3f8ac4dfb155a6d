"""Finds a process's CPython, and knows where each 64-bit version keeps the fields that we read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from . import elf
from .memory import Invalid, Memory

INTERPRETER = re.compile(r"/(libpython[\d.]+\w*\.so[\d.]*|python[\d.]*\w?)$")
# Before `Py_Version`, a release is known by a function that it was the first to export.
_FIRST_EXPORTS = {10: b"Py_NewRef", 9: b"PyFrame_GetCode", 8: b"PyConfig_Read", 7: b"_PyRuntime"}

# These are the same in every version that has them. Each string is a `struct` format.
TYPE_NAME = 24  # tp_name
TYPE_AND_DICT_KEYS = "<8xQ16xQ"  # ob_type and, in a dict, ma_keys
BYTES_SIZE, BYTES_DATA = 16, 32
STR_LENGTH_AND_STATE = "16xQ8xH"
STR_WIDTH, STR_IS_COMPACT, STR_IS_ASCII = 7, 8, 16  # in the state, from `Layout.str_width_bit` on
GIL = "Qi"  # last_holder and locked
# From 3.11:
CHUNK_BYTES = 16 << 10  # the usual size of a chunk of frames
KEYS_HEADER, KEYS_INDICES = "9xB14xQ", 32  # dk_log2_index_bytes and dk_nentries; dk_indices
_IS_FREE_THREADED = 16  # from 3.13, in the table with which `_PyRuntime` begins
# Types:
TYPE = "24xQqq120xQ64xQ16xQ16xq48xQ"  # name, sizes, flags, members, dict, dictoffset and mro
INLINE_VALUES, MANAGED_DICT = 1 << 2, 1 << 4  # two of the flags, from 3.13 and from 3.11
IS_TYPE = 1 << 31
MEMBER = "Qi4xq16x"  # a PyMemberDef: name, kind and offset
OBJECT_MEMBERS = (6, 16)  # the kinds that point to an object
# Objects. SIZE is also where a float has its value, and a cell or weak reference its object.
SIZE = 16
LIST_ITEMS = INT_DIGITS = 24
DICT = "16xq8xQQ"  # ma_used, ma_keys and ma_values
OLD_KEYS_HEADER, OLD_KEYS_INDICES = "8xq16xq", 40  # dk_size and dk_nentries, up to 3.10
KEYS_KIND = 10  # 0 if each entry begins with a hash
SET = "24xqqQ"  # used, mask and table
DEQUE, DEQUE_BLOCK = "24xQ8xq", 64  # the first block, and the first item's index in it
DICT_BEFORE_OBJECT, VALUES_BEFORE_OBJECT = -24, -32  # the second only in 3.11
EXCEPTION_ARGS = 24
TRACEBACK = "16xQQi"  # tb_next, tb_frame and tb_lasti
NEXT_THREAD = 8
FRAME_IN_OBJECT = 24  # from 3.11
FIRST_SHIM_OWNER = 3  # a frame with this owner or a later one marks a call from C


class Runtime(NamedTuple):
    """From 3.13 these are places in the table of offsets with which `_PyRuntime` begins."""

    finalizing: int  # in `_PyRuntime`
    interpreters: int  # in `_PyRuntime`: the newest interpreter. The main one follows it
    threads: int  # in an interpreter
    gil: int  # in an interpreter, or before 3.12 in `_PyRuntime`


class ThreadState(NamedTuple):
    pthread: int
    frame: int  # in 3.11 and 3.12, a `_PyCFrame` that points to it
    handled: int  # exc_info
    handled_item: str = "QQ"  # the exception, and the previous item
    frame_in_cframe: int | None = None
    chunk: int | None = None  # the chunk that holds its frames, and then their top


class FrameFields(NamedTuple):
    previous: int
    code: int
    globals: int
    position: int  # f_lasti, or from 3.11 a pointer to the instruction
    top: int  # of the value stack, while the frame is suspended
    variables: int
    in_generator: int
    is_outermost: tuple[str, tuple[int, ...]]  # fields, and their values in a thread's first frame
    owner: int | None = None
    copy: int | None = None  # which thread's copy of the bytecode it runs, if each has its own


class Objects(NamedTuple):
    runtime: Runtime
    thread: ThreadState
    frame: FrameFields
    variable_names: tuple[int, ...] = (96,)  # the tuples in a code object that list them, in order
    bytecode: int = 0  # in a code object, from 3.11
    traceback: int = 40  # in an exception
    shared_keys: int = 880  # in a class: the names of its instances' attributes
    tuple_items: int = 24
    function_code: int = 48
    module_name: int = 48


class Layout(NamedTuple):
    minor: int
    code: str  # co_firstlineno, co_filename, co_name, co_qualname from 3.11, and the line table
    objects: Objects
    ascii_text: int = 48  # in a compact str
    other_text: int = 72
    # Without a GIL, each object's header is longer by this much. Only stacks are read there.
    longer_by: int = 0
    str_width_bit: int = 2


class Interpreter(NamedTuple):
    layout: Layout
    image: elf.Image
    runtime: int  # the address of `_PyRuntime`
    offsets: Runtime


_3_9 = Objects(
    Runtime(16, 32, 8, 360),
    ThreadState(176, 24, 144, "8xQ8xQ"),
    FrameFields(24, 32, 48, 104, 72, 360, 16, ("96xQ12xB", (0, 1))),  # no generator, and executing
    variable_names=(72, 88, 80),
    traceback=32,
    function_code=16,
)
_3_8 = _3_9._replace(runtime=Runtime(16, 32, 8, 1160))
_3_7 = _3_9._replace(runtime=Runtime(8, 24, 8, 1272), variable_names=(64, 80, 72))
_3_10 = _3_9._replace(
    frame=FrameFields(24, 32, 48, 96, 80, 352, 16, ("88xQ12xB", (0, 0))), function_code=48
)
_3_11 = Objects(
    Runtime(24, 40, 16, 368),
    ThreadState(152, 56, 120, frame_in_cframe=8, chunk=296),
    FrameFields(48, 32, 8, 56, 64, 72, 80, ("68xBB", (1, 0))),  # an entry, owned by the thread
    bytecode=184,
    shared_keys=872,
)
_3_12 = Objects(
    Runtime(24, 40, 72, 1048),
    ThreadState(136, 56, 104, frame_in_cframe=0, chunk=232),
    FrameFields(8, 0, 24, 56, 64, 72, 72, ("70xB", (3,)), owner=70),
    bytecode=192,
)
_3_13 = _3_12._replace(
    runtime=Runtime(32, 40, 72, 144), thread=ThreadState(152, 72, 120, chunk=232), bytecode=200
)
_3_14 = _3_13._replace(
    runtime=Runtime(32, 40, 72, 152),
    frame=_3_13.frame._replace(variables=80, is_outermost=("74xB", (3,)), owner=74),
    bytecode=208,
    tuple_items=32,
)
_3_14T = _3_14._replace(frame=_3_14.frame._replace(is_outermost=("78xB", (3,)), owner=78, copy=72))
_3_15 = _3_14._replace(thread=ThreadState(176, 72, 144, chunk=256), shared_keys=888, module_name=40)
_3_15T = _3_15._replace(frame=_3_14T.frame)
_LAYOUTS = (
    Layout(7, "36xi56xQQQ", _3_7),
    Layout(8, "40xi60xQQQ", _3_8),
    Layout(9, "40xi60xQQQ", _3_9),
    Layout(10, "40xi60xQQQ", _3_10),
    Layout(11, "72xi36xQQQQ", _3_11),
    Layout(12, "68xi40xQQQQ", _3_12, 40, 56),
    Layout(13, "68xi40xQQQQ", _3_13, 40, 56),
    Layout(13, "68xi40xQQQQ", _3_13, 40, 56, longer_by=16),
    Layout(14, "68xi40xQQQQ", _3_14, 40, 56),
    Layout(14, "68xi40xQQQQ", _3_14T, 40, 56, longer_by=16, str_width_bit=8),
    Layout(15, "68xi40xQQQQ", _3_15, 40, 56),
    Layout(15, "68xi40xQQQQ", _3_15T, 40, 56, longer_by=16, str_width_bit=8),
)


class UnknownPython(Invalid):
    """The process has no CPython whose layout we know."""


def interpreter_files(mapped_files: Iterable[str]) -> list[str]:
    """The files that may hold the interpreter: as for the dynamic linker, the program first."""
    found = [path for path in mapped_files if "python" in path[-32:] and INTERPRETER.search(path)]
    return sorted(found, key=lambda path: "/libpython" in path)


def find(memory: Memory, files: Mapping[str, int]) -> Interpreter:
    """`files` are the process's mapped files. Raises `UnknownPython`."""
    for path in interpreter_files(files):
        with suppress(Invalid):
            image = elf.image(memory, files[path])
            if runtime := elf.address_of(memory, image, b"_PyRuntime"):
                layout = _layout(memory, image, runtime)
                offsets = layout.objects.runtime
                if layout.minor >= 13:
                    offsets = Runtime(*(memory.word(runtime + at) for at in offsets))
                return Interpreter(layout, image, runtime, offsets)
    raise UnknownPython


def _layout(memory: Memory, image: elf.Image, runtime: int) -> Layout:
    if version := elf.address_of(memory, image, b"Py_Version"):
        minor = memory.word(version) >> 16 & 0xFF
    else:
        minor = next(n for n, name in _FIRST_EXPORTS.items() if elf.address_of(memory, image, name))
    is_free_threaded = minor >= 13 and memory.word(runtime + _IS_FREE_THREADED) == 1
    for layout in _LAYOUTS:
        if (layout.minor, bool(layout.longer_by)) == (minor, is_free_threaded):
            return layout
    raise UnknownPython

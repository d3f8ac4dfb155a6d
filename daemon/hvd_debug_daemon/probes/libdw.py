"""Unwinds a captured stack and names its frames, through elfutils' libdw. It pauses nothing."""

from __future__ import annotations

import ctypes as c
import os
import re
from collections.abc import Iterator
from functools import cache
from glob import escape, glob
from importlib.util import find_spec
from typing import Any, NamedTuple

from .frame_records import FrameRecords
from .frame_variables import FrameVariables
from .memory import Memory
from .native_capture import IS_X86, MACHINE, Capture
from .native_protocol import RawFrame

_RIP = 16  # in DWARF's numbers
_MAX_FRAMES = 256
_MAX_GUESSES = 32
_LIBC = re.compile(r"/(libc|libpthread|ld-musl)[-.][^/]*$")
_INLINED_SUBROUTINE, _NAME, _CALL_FILE, _CALL_LINE = 0x1D, 0x03, 0x58, 0x59  # DW_TAG_ and DW_AT_

_P, _WORD, _TEXT = c.c_void_p, c.c_uint64, c.c_char_p
_Die = _WORD * 4  # Dwarf_Die, and Dwarf_Attribute, are no larger
_FIND_DEBUGINFO = (_P, _P, _TEXT, _WORD, _P, _P, c.c_uint32, _P)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "dwarf_attr_integrate": (_P, _P, c.c_uint, _P),
    "dwarf_filesrc": (_TEXT, _P, c.c_size_t, _P, _P),
    "dwarf_formstring": (_TEXT, _P),
    "dwarf_formudata": (c.c_int, _P, _P),
    "dwarf_getscopes": (c.c_int, _P, _WORD, _P),
    "dwarf_getscopes_die": (c.c_int, _P, _P),
    "dwarf_getsrcfiles": (c.c_int, _P, _P, _P),
    "dwarf_tag": (c.c_int, _P),
    "dwfl_addrmodule": (_P, _P, _WORD),
    "dwfl_attach_state": (c.c_bool, _P, _P, c.c_int, _P, _P),
    "dwfl_begin": (_P, _P),
    "dwfl_errmsg": (_TEXT, c.c_int),
    "dwfl_frame_pc": (c.c_bool, _P, _P, _P),
    "dwfl_frame_reg": (c.c_int, _P, c.c_uint, _P),
    "dwfl_getthread_frames": (c.c_int, _P, c.c_int, _P, _P),
    "dwfl_line_comp_dir": (_TEXT, _P),
    "dwfl_lineinfo": (_TEXT, *[_P] * 6),
    "dwfl_linux_proc_find_elf": (c.c_int, _P, _P, _TEXT, _WORD, _P, _P),
    "dwfl_linux_proc_report": (c.c_int, _P, c.c_int),
    "dwfl_module_addrdie": (_P, _P, _WORD, _P),
    "dwfl_module_addrname": (_TEXT, _P, _WORD),
    "dwfl_module_getelf": (_P, _P, _P),
    "dwfl_module_getsrc": (_P, _P, _WORD),
    "dwfl_module_info": (_TEXT, *[_P] * 8),
    "dwfl_report_end": (c.c_int, _P, _P, _P),
    "dwfl_standard_find_debuginfo": (c.c_int, *_FIND_DEBUGINFO),
    "dwfl_thread_state_register_pc": (None, _P, _WORD),
    "dwfl_thread_state_registers": (c.c_bool, _P, c.c_int, c.c_uint, _P),
}


@cache
def _library() -> c.CDLL:
    """pystack's wheel is how pip gets us a libdw. A pystack built from source uses the system's."""
    spec = find_spec("pystack")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else ""
    library = c.CDLL([*glob(f"{escape(folder)}.libs/libdw*.so*"), "libdw.so.1"][0])
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


class _Step(NamedTuple):
    """One frame, before it is named."""

    address: int
    sp: int
    saved: dict[int, int]  # the callee-saved registers; 0 where unknown


def reaches_the_start(frames: list[RawFrame]) -> bool:
    """Whether the stack goes back to where the C library has started the program or the thread."""
    in_libc = [bool(_LIBC.search(frame.module)) for frame in frames]
    has_start = any(frame.function.startswith(("__libc_start", "start_thread")) for frame in frames)
    return has_start or (in_libc[:2] == [True, True] and not all(in_libc))


class Unwinder:
    """For one process."""

    def __init__(self, memory: Memory, *, with_source: bool) -> None:
        pid = memory.pid
        self._pid, self._memory, self._with_source = pid, memory, with_source
        self._dw = dw = _library()
        self._capture = Capture(0, {}, b"")
        self.variables = FrameVariables(pid, self._read)
        self._records = FrameRecords(memory, self._read)
        self._places: dict[int, list[RawFrame]] = {}
        # libdw keeps these pointers, so the objects must live as long as we do.
        self._functions = [
            c.CFUNCTYPE(c.c_int, _P, _P, _TEXT, _WORD, _P, _P)(self._find_elf),
            c.CFUNCTYPE(c.c_int, *_FIND_DEBUGINFO)(self._find_debuginfo),
            c.CFUNCTYPE(c.c_int, _P, _P, _P)(lambda *_: 0),  # next_thread
            c.CFUNCTYPE(c.c_bool, _P, c.c_int, _P, _P)(lambda *_: True),  # get_thread
            c.CFUNCTYPE(c.c_bool, _P, _WORD, c.POINTER(_WORD), _P)(self._read_word),
            c.CFUNCTYPE(c.c_bool, _P, _P)(self._set_registers),
        ]
        pointers = [c.cast(function, _P) for function in self._functions]
        self._callbacks, self._thread_callbacks = (_P * 4)(*pointers[:2]), (_P * 6)(*pointers[2:])
        self._session = dw.dwfl_begin(self._callbacks)
        if (
            dw.dwfl_linux_proc_report(self._session, pid)
            or dw.dwfl_report_end(self._session, None, None)
            or not dw.dwfl_attach_state(self._session, None, pid, self._thread_callbacks, None)
        ):
            raise OSError(dw.dwfl_errmsg(-1).decode())

    def unwind(self, tid: int, capture: Capture) -> list[RawFrame]:
        """Outermost first."""
        steps = self._walk(tid, capture)
        if steps and MACHINE.fp not in capture.registers and not self._is_whole(steps):
            steps = self._walk_with_frame_pointer(tid, capture, steps[-1]) or steps
        frames = []
        for (address, sp, saved), end in zip(steps, [*(step.sp for step in steps[1:]), 0]):
            place = self.place(address)
            is_users = self._with_source and bool(place[0].line or ".so" not in place[0].module)
            checksum = self.variables.checksum(sp, end, [*saved.values()], follow_pointers=is_users)
            frames += [frame._replace(checksum=checksum) for frame in place]
        return frames[::-1]

    def _walk(self, tid: int, capture: Capture) -> list[_Step]:
        """Innermost first."""
        self._capture = capture
        steps: list[_Step] = []

        def keep(frame: int, _: int) -> int:
            pc, is_current = _WORD(), c.c_bool()
            self._dw.dwfl_frame_pc(frame, c.byref(pc), c.byref(is_current))
            # A return address lies just after the call, and so may belong to the next line.
            address = pc.value if is_current else pc.value - 1
            saved = {number: self._register(frame, number) for number in MACHINE.callee_saved}
            steps.append(_Step(address, self._register(frame, MACHINE.sp), saved))
            return len(steps) >= _MAX_FRAMES

        callback = c.CFUNCTYPE(c.c_int, _P, _P)(keep)
        self._dw.dwfl_getthread_frames(self._session, tid, callback, None)
        return steps

    def _walk_with_frame_pointer(self, tid: int, capture: Capture, last: _Step) -> list[_Step]:
        """Goes on past a frame that needs the frame pointer, which a sleeping thread does not show.

        It tries each frame record above that frame. One that is known to be the frame's own wins,
        and otherwise the nearest that gives a whole stack, since a farther one would skip callers.
        """
        if last.saved[MACHINE.fp] or not last.sp:  # something else has ended the walk
            return []
        module, start = self._dw.dwfl_addrmodule(self._session, last.address), _WORD()
        self._dw.dwfl_module_info(module, None, c.byref(start), *[None] * 6)
        nearest: list[_Step] = []
        records = self._records.above(last.sp, last.address, start.value)
        for count, (record, is_its_own) in enumerate(records):
            if record > nearest[-1].sp if nearest else count > _MAX_GUESSES:
                break
            if is_its_own or not nearest:
                registers = {**capture.registers, MACHINE.fp: record}
                steps = self._walk(tid, capture._replace(registers=registers))
                if self._is_whole(steps):
                    nearest = steps
                    if is_its_own:
                        break
        return nearest

    def _is_whole(self, steps: list[_Step]) -> bool:
        return reaches_the_start([self.place(step.address)[-1] for step in reversed(steps)])

    def place(self, address: int) -> list[RawFrame]:
        """The functions at an address, innermost first: there are several if some were inlined."""
        if address not in self._places:
            self._places[address] = list(self._name(address))
        return self._places[address]

    def _find_elf(self, module: int, user: int, name: bytes, base: int, file: int, elf: int) -> int:
        """Opens the file that the process sees, which in a container is not the one that we do."""
        path = b"/proc/%d/root%s" % (self._pid, name) if name.startswith(b"/") else name
        return int(self._dw.dwfl_linux_proc_find_elf(module, user, path, base, file, elf))

    def _find_debuginfo(self, module: int, user: int, name: bytes, *more: int) -> int:
        """Skips the debug files of system libraries, which are slow and name no user line."""
        if not self._with_source or name.startswith((b"/lib", b"/usr/lib")):
            return -1
        return int(self._dw.dwfl_standard_find_debuginfo(module, user, name, *more))

    def _set_registers(self, thread: int, _: int) -> bool:
        registers = dict(self._capture.registers)
        if IS_X86:  # the rule that unwinds a PLT stub reads the pc as a register
            registers[_RIP] = self._capture.pc
        for number, value in registers.items():
            self._dw.dwfl_thread_state_registers(thread, number, 1, c.byref(_WORD(value)))
        self._dw.dwfl_thread_state_register_pc(thread, self._capture.pc)
        return True

    def _read_word(self, _: int, address: int, result: Any, __: int) -> bool:
        data = self._read(address, 8)
        result[0] = int.from_bytes(data, "little")
        return len(data) == 8

    def _read(self, address: int, size: int) -> bytes:
        start = address - self._capture.registers[MACHINE.sp]
        if 0 <= start <= len(self._capture.stack) - size:
            return self._capture.stack[start : start + size]
        try:
            return os.pread(self._memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""

    def _register(self, frame: int, number: int) -> int:
        """0 if it is not known."""
        value = _WORD()
        return 0 if self._dw.dwfl_frame_reg(frame, number, c.byref(value)) else value.value

    def _name(self, address: int) -> Iterator[RawFrame]:
        dw, bias, number = self._dw, _WORD(), c.c_int()
        module = dw.dwfl_addrmodule(self._session, address)
        if not module:
            yield RawFrame("", address, "")
            return
        path = _text(dw.dwfl_module_info(module, *[None] * 7))
        dw.dwfl_module_getelf(module, c.byref(bias))
        frame = RawFrame(
            path, address - bias.value, _text(dw.dwfl_module_addrname(module, address))
        )
        if self._with_source and (line := dw.dwfl_module_getsrc(module, address)):
            folder = _text(dw.dwfl_line_comp_dir(line))
            file = _text(dw.dwfl_lineinfo(line, None, c.byref(number), None, None, None))
            frame = frame._replace(file=os.path.join(folder, file), line=number.value)
            for function, file, called_at in self._inlined(module, address):
                yield frame._replace(function=function)
                frame = frame._replace(file=os.path.join(folder, file), line=called_at)
        yield frame

    def _inlined(self, module: int, address: int) -> Iterator[tuple[str, str, int]]:
        """Each inlined function at an address, with the file and line that call it."""
        dw, bias, files, scopes = self._dw, _WORD(), _P(), c.POINTER(_Die)()
        unit = dw.dwfl_module_addrdie(module, address, c.byref(bias))
        if not unit or dw.dwarf_getscopes(unit, address - bias.value, c.byref(scopes)) <= 0:
            return
        dw.dwarf_getsrcfiles(unit, c.byref(files), None)
        # The first call gave the scopes of the inlined source; this gives those of its callers.
        for index in range(dw.dwarf_getscopes_die(scopes[0], c.byref(scopes))):
            if dw.dwarf_tag(scopes[index]) == _INLINED_SUBROUTINE:
                name, file, line = (
                    dw.dwarf_attr_integrate(scopes[index], key, storage) and storage
                    for key, storage in (
                        (_NAME, _Die()),
                        (_CALL_FILE, _Die()),
                        (_CALL_LINE, _Die()),
                    )
                )
                path = dw.dwarf_filesrc(files, self._number(file), None, None)
                yield _text(dw.dwarf_formstring(name)), _text(path), self._number(line)

    def _number(self, attribute: Any) -> int:
        value = _WORD()
        self._dw.dwarf_formudata(attribute, c.byref(value))
        return value.value


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")

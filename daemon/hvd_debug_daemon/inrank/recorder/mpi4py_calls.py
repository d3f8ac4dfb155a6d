"""Wrappers for mpi4py's collectives and messages.

These run in the job's inner loops, where each further Python call adds a tenth to their cost.
That is why they use `intercept` directly, and read their arguments inline.
"""

from __future__ import annotations

import sys
from sys import _getframe

from . import layout
from .layout import COLLECTIVE, FORGOTTEN, NOTHING, RECEIVE, SEND, STATE
from .mpi4py_groups import LIBRARY
from .mpi4py_requests import REFUSALS, as_int, ask_for
from .wrapping import intercept, was_refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .groups import Group
    from .mpi4py_groups import Groups
    from .mpi4py_requests import Requests

    Arguments = tuple[Any, ...]
    # A message's slot, group and peer, and the Status in which a wildcard's source will be.
    Message = tuple[int, Group, int, Any]

_NUMERIC_KINDS = "biufc"


class Calls:
    def __init__(self, groups: Groups, requests: Requests) -> None:
        self.mpi, self.ring = groups.mpi, groups.ring
        self.groups, self.requests = groups, requests
        # NumPy's array type, once the job has imported it, and the note of each dtype.
        self._array: Any = None
        self._dtypes: dict[Any, int] = {}

    def collective(self, original: Any, root_at: int, buffer: str, posts: bool = False) -> Any:
        ring, groups, dtypes = self.ring, self.groups, self._dtypes
        handle_of, open_call = groups.handle_of, ring.begin
        operation = ring.operation(LIBRARY, original.__name__, COLLECTIVE)

        def begin(args: Arguments, kwargs: dict[str, Any]) -> int:
            group = groups[handle_of(args[0])]
            root = count = NOTHING
            dtype = 0
            if root_at:
                root = args[root_at] if len(args) > root_at else kwargs.get("root", 0)
                if type(root) is not int:
                    root = as_int(root)
            if buffer:
                data: Any = args[1] if len(args) > 1 else kwargs.get(buffer)
                if type(data) is self._array:
                    count, dtype = data.size, dtypes.get(data.dtype) or self._note(data.dtype)
                else:
                    count, dtype = self._measure(data)
            number = group.collectives + 1
            slot = open_call(operation, _getframe(2), group.id, number, root, count, dtype)
            ring.words[group.counter] = group.collectives = number
            return slot

        def post(slot: int, request: Any) -> None:
            self.requests.post(request, slot, COLLECTIVE, groups.unknown)

        return intercept(original, begin, post if posts else ring.end, self._failed, REFUSALS)

    def _failed(self, slot: int, error: BaseException) -> None:
        if was_refused(error):
            for group in list(self.groups.values()):
                if group.id == self.ring.words[slot + layout.GROUP]:
                    group.count(-1)
        self.ring.fail(slot, error)

    def _measure(self, data: Any) -> tuple[int, int]:
        """The element count and dtype of an array, or of the usual `[array, MPI.DOUBLE]`."""
        if self._array is None:
            self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        if type(data) in (list, tuple) and len(data) == 2 and type(data[1]) is self.mpi.Datatype:
            data = data[0]
        if type(data) is not self._array:
            return NOTHING, 0
        return data.size, self._dtypes.get(data.dtype) or self._note(data.dtype)

    def _note(self, dtype: Any) -> int:
        if dtype.kind not in _NUMERIC_KINDS:
            return 0
        plain = sys.modules["numpy"].dtype(dtype.str)  # the job's own may carry its objects
        note = self._dtypes[plain] = self.ring.dtype(plain.name)
        return note

    def _opening(self, name: str, kind: int, peer_at: int, tag_name: str, depth: int) -> Any:
        """The step that opens a message. `depth` is that of the job's frame, seen from the step.

        It asks for a Status where only that will tell who has sent.
        """
        ring, groups, anybody = self.ring, self.groups, self.mpi.ANY_SOURCE
        handle_of, open_call, tag_at = groups.handle_of, ring.begin, peer_at + 1
        operation = ring.operation(LIBRARY, name, kind)
        sends, has_status = kind == SEND, name.lower() != "irecv"
        peer_name, no_peer, no_tag = ("dest", None, 0) if sends else ("source", anybody, NOTHING)

        def begin(args: Arguments, kwargs: dict[str, Any]) -> Message:
            group, given = groups[handle_of(args[0])], len(args)
            peer = args[peer_at] if given > peer_at else kwargs.get(peer_name, no_peer)
            if type(peer) is not int:
                peer = as_int(peer)
            tag = args[tag_at] if given > tag_at else kwargs.get(tag_name, no_tag)
            number, status = 0, None
            if sends:
                at, next_number = group.sent[peer]
                ring.words[at] = number = next_number()
            elif peer == anybody and has_status:
                status = ask_for(args, kwargs, tag_at + 1, "status", self.mpi.Status)
            slot = open_call(operation, _getframe(depth), group.id, number, peer, tag)
            return slot, group, peer, status

        return begin

    def message(self, original: Any, kind: int, peer_at: int, posts: bool = False) -> Any:
        """A send, a receive or a blocking probe. The tag always follows the peer."""
        name, post_request = original.__name__, self.requests.post
        begin = self._opening(name, kind, peer_at, "tag", 2)
        end = self._received if kind == RECEIVE and name.lower() != "probe" else self._ended

        def post(message: Message, request: Any) -> None:
            post_request(request, message[0], kind, message[1], message[2])

        return intercept(original, begin, post if posts else end, self._message_failed, REFUSALS)

    def _ended(self, message: Message, _: object) -> None:
        self.ring.end(message[0])

    def _received(self, message: Message, _: object) -> None:
        slot, group, peer, status = message
        at, next_number = group.received[peer if status is None else status.source]
        self.ring.words[at] = next_number()
        self.ring.end(slot)

    def _message_failed(self, message: Message, error: BaseException) -> None:
        if self.ring.words[
            message[0] + layout.SEQUENCE
        ]:  # a send was counted, and may not have left
            self.ring.words[layout.MISCOUNTED_AT] = 1
        self.ring.fail(message[0], error)

    def exchange(self, original: Any, source_at: int) -> Any:
        """Sendrecv, as a send and a receive that are both waited on."""
        send = self._opening(original.__name__, SEND, 2, "sendtag", 3)
        receive = self._opening(original.__name__, RECEIVE, source_at, "recvtag", 3)
        nobody, end_send, end_receive = self.mpi.PROC_NULL, self.ring.end, self._received

        def begin(args: Arguments, kwargs: dict[str, Any]) -> tuple[Message, Message]:
            sent = send(args, kwargs)
            try:
                both = sent, receive(args, kwargs)
            except BaseException:
                self.ring.forget(sent[0])
                raise
            if sent[2] == nobody:  # as at the edge of a grid
                self.ring.words[sent[0] + STATE] = FORGOTTEN
            if both[1][2] == nobody:
                self.ring.words[both[1][0] + STATE] = FORGOTTEN
            return both

        def end(both: tuple[Message, Message], _: object) -> None:
            end_send(both[0][0])
            end_receive(both[1], None)

        def fail(both: tuple[Message, Message], error: BaseException) -> None:
            for message in both:
                self._message_failed(message, error)

        return intercept(original, begin, end, fail, REFUSALS)

    def poll(self, original: Any) -> Any:
        """Iprobe and Improbe. Those that find nothing make one posted receive, which is polled."""
        ring, groups, anybody = self.ring, self.groups, self.mpi.ANY_SOURCE
        operation = ring.operation(LIBRARY, original.__name__, RECEIVE)
        consumes = original.__name__.lower() == "improbe"

        def begin(args: Arguments, kwargs: dict[str, Any]) -> tuple[Group, int, int]:
            peer = args[1] if len(args) > 1 else kwargs.get("source", anybody)
            tag = args[2] if len(args) > 2 else kwargs.get("tag", NOTHING)
            return groups[groups.handle_of(args[0])], as_int(peer), as_int(tag)

        def end(key: tuple[Group, int, int], found: Any) -> None:
            group, peer, tag = key
            if found is not None and found is not False:
                ring.withdraw(key)
                if consumes:
                    group.received.add(peer)
                return
            caller = _getframe(2)
            slot = ring.posted.get(key)
            if slot is None:
                slot = ring.begin(operation, caller, group.id, 0, peer, tag)
                ring.post(key, slot)
            ring.polled(slot, caller)

        return intercept(original, begin, end, refusals=REFUSALS)

"""What `native_reader`, a process of its own, and its callers agree on."""

from collections.abc import Sequence
from typing import NamedTuple

READER = "hvd_debug_daemon.probes.native_reader"
PAUSE_LIMIT_S = 1.8
SAMPLE_PERIOD_S = 0.04
EXIT_TRACED = 10
EXIT_DENIED = 11
EXIT_NEEDS_A_PAUSE = 12
# The reason in the gap of a rank that a request at depth NATIVE would be able to read.
NEEDS_A_PAUSE = "it cannot be read without a pause here, and the job may be healthy"


class Request(NamedTuple):
    tids: tuple[int, ...] = ()  # empty for every thread
    with_source: bool = False
    samples: int = 1
    may_pause: bool = False
    as_it_runs: bool = False  # sample one thread only while it has a CPU, and as fast as possible
    addresses: Sequence[int] = ()  # read no thread, and name the callers at these return addresses


class RawFrame(NamedTuple):
    module: str  # the program or shared library
    offset: int  # of the instruction, as addr2line takes it
    function: str  # empty if the module is stripped
    file: str = ""  # of the source; empty without debug information
    line: int = 0
    checksum: int = 0  # of the frame's local variables

"""The reader of Python objects, on each Python that the tests have.

MORE_PYTHONS lists further interpreters, separated as in PATH.
"""

import os
import random
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from hvd_debug_daemon.probes import python_frames
from hvd_debug_daemon.probes.memory import Invalid
from hvd_debug_daemon.probes.python_objects import Object
from tests.harness import HOROVOD, JOBS, TORCH_ENV

PROGRAM = JOBS / "python_objects.py"
PYTHONS = [sys.executable, str(HOROVOD / "bin/python"), str(TORCH_ENV / "bin/python")]
PYTHONS += filter(None, os.environ.get("MORE_PYTHONS", "").split(os.pathsep))


@contextmanager
def waiting(python, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([python, PROGRAM, *arguments], text=True, **pipes) as process:
        try:
            yield process.pid, int(process.stdout.readline().split()[1])
        finally:
            process.kill()


@pytest.fixture(scope="module", params=PYTHONS)
def target(request):
    with waiting(request.param) as found:
        yield found


@pytest.fixture
def python(target):
    with python_frames.attach(target[0]) as attached:
        yield attached


@pytest.fixture
def held(python):
    return python.threads()[0].frames()[1].locals()


def test_frames_and_their_names(python, target):
    (thread,) = python.threads()
    module, holder, wait = thread.frames()
    assert thread.pthread == target[1]
    assert [f.place.function for f in (module, holder, wait)] == ["<module>", "__init__", "wait"]
    assert PROGRAM.read_text().split("\n")[holder.place.line - 1].strip() == "wait()"
    assert holder.lookup("captured").number() == wait.lookup("captured").number() == 4
    assert wait.lookup("LIMIT").number() == module.lookup("LIMIT").number() == 7
    assert wait.lookup("plain") is None
    system = module.lookup("sys")
    assert system.attribute("platform").text() == "linux"
    assert system.field(system.heap.fields.module_name).text() == "sys"
    assert python_frames.start_of(module.lookup("fail")).function == "fail"


def test_numbers_and_texts(held):
    numbers = [repr(item.number()) for item in held["numbers"].items()]
    assert numbers == list(map(repr, [0, -1, 2**40, -(2**70), 0.5, True, False, None, None]))
    assert [item.is_none for item in held["numbers"].items()[-2:]] == [True, False]
    texts = held["texts"].items()
    assert [item.text(6) for item in texts] == ["", "plain", "café", "雪", "🙂", "fit", "xxxxxx"]
    assert texts[-1].length() == 5000


def test_attributes(held):
    for name in ("plain", "with_dict", "many"):
        assert held[name].attribute("step").number() == 3
        assert held[name].attribute("inner", "patience").number() == 5
        assert held[name].attribute("gone") is None
    assert set(held["plain"].attributes()) == {"step", "inner"}
    assert (held["plain"].type_name, held["plain"].is_a("Base")) == ("Plain", True)
    assert held["with_dict"].attribute("late").number() == 1
    assert held["many"].attribute("a49").number() == 49
    assert held["slotted"].attribute("size").number() == 11
    assert held["slotted"].attribute("empty") is None
    assert (held["count"].number(), held["count"].attribute("unit").text()) == (9, "rows")
    assert held["point"].attribute("y").number() == 2
    assert held["reference"].referent() == held["plain"]


def test_containers(held):
    assert (held["table"].length(), held["table"].get(299).text()) == (299, "299")
    assert [key.number() for key, _ in held["table"].pairs()] == list(range(1, 300))
    assert sorted(item.number() for item in held["members"].items()) == [1, 3]
    assert [item.number() for item in held["queue"].items()] == list(range(1, 200))
    assert held["plain"].length() is None


def test_a_suspended_coroutine_leads_to_what_it_awaits(held):
    outer = python_frames.frame_of(held["task"])
    inner = python_frames.frame_of(outer.awaited())
    assert (outer.place.function, inner.place.function) == ("outer", "inner")
    assert inner.lookup("depth").number() == 2
    assert python_frames.frame_of(inner.awaited()).lookup("self").type_name == "Signal"


def test_the_exception_that_a_finally_block_handles(python):
    error = python.threads()[0].exception()
    (_, passed), (frame, raised) = python_frames.traceback_of(error)
    lines = PROGRAM.read_text().split("\n")
    assert error.type_name == "MemoryError"
    assert lines[passed.line - 1].strip() == "fail(12)"
    assert "raise MemoryError" in lines[raised.line - 1]
    assert frame.lookup("rows").number() == 12


def read_everything(value):
    for read in ("number", "text", "length", "items", "pairs", "attributes", "referent"):
        with suppress(Invalid):
            getattr(value, read)()
    with suppress(Invalid):
        value.attribute("step")
    with suppress(Invalid):
        python_frames.traceback_of(value)


def test_garbage_is_invalid_and_nothing_worse(target, held):
    chance, near = random.Random(1), [value.address for value in held.values()]
    for _ in range(10):
        with python_frames.attach(target[0]) as python:
            for _ in range(100):
                address = chance.choice(near) + 8 * chance.randrange(-300, 300)
                read_everything(Object(python.heap, address))
                with suppress(Invalid):
                    python_frames.Frame(python.heap, address).locals()
                with suppress(Invalid):
                    python_frames.Thread(python.heap, address).frames()
            with pytest.raises(Invalid):
                Object(python.heap, 2**64 - 8).number()


@pytest.mark.parametrize("interpreter", PYTHONS)
def test_a_running_thread_is_read_or_invalid(interpreter):
    seen = 0
    with waiting(interpreter, "churn") as (pid, _):
        while seen < 30:
            with suppress(Invalid), python_frames.attach(pid) as python:
                for frame in python.threads()[1].frames():
                    for value in frame.locals().values():
                        read_everything(value)
                seen += 1
        with python_frames.attach(pid) as python:
            assert python.threads()[0].frames()[0].lookup("LIMIT").number() == 7

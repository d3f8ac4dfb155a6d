"""A job fares the same with the recorder as without: its exceptions, imports and tools."""

import ast
import sys

import coverage
import pytest

from tests.harness import ROOT
from tests.recorded import run, run_both

# Raises, in a forked child for each, at every line of the recorder that `work()` runs. A trace
# function stands in for the signal, as it can pick its moment. Prints the trials that lost it.
RAISES_AT_EVERY_LINE = """
import os, sys
def trial(work, error, count):
    def trace(frame, event, _):
        nonlocal count
        if "hvd-debug" not in frame.f_code.co_filename:
            return None
        count -= event == "line"
        if count < 0:
            raise error
        return trace
    sys.settrace(trace)
    try:
        work()
    except BaseException as caught:
        os._exit(0 if caught is error else 1)
    os._exit(1 if count < 0 else 2)
def lost_in(work, step=1):
    lost = []
    errors = [ValueError("x"), TimeoutError("x"), KeyError("x"), AttributeError("x"), SystemExit(1)]
    for count in range(0, 100_000, step):
        if not os.fork():
            trial(work, errors[count % len(errors)], count)
        status = os.wait()[1] >> 8
        if status == 2:
            return lost, count > 5
        lost += [count] * status
"""


def test_an_exception_raised_at_any_line_of_a_wrapper_reaches_the_job(tmp_path):
    source = """
from _hvd_debug.inrank.recorder.startup import record_startup
start = record_startup(lambda: None, "library", "start")
def leave():
    try:
        sys.exit(3)
    except SystemExit as error:
        if error.code != 3:
            raise
start()
print(lost_in(start, step=7), lost_in(leave, step=3))
"""
    job = run(tmp_path, RAISES_AT_EVERY_LINE + source)
    assert job.seen == (0, ["([], True) ([], True)"], "")


HANDLERS = {
    "plain": "def handler(number, frame): raise OSError('late')",
    "any arguments": "def handler(*_): raise OSError('late')",
    "deleted arguments": "def handler(number, frame):\n del number, frame\n raise OSError('late')",
}


@pytest.mark.parametrize("file", ["/job/train.py", "/env/site-packages/timeouts.py"])
def test_a_handlers_exception_is_told_from_a_failure_of_the_recorder(tmp_path, file):
    source = f"""
        import os, signal, traceback
        from _hvd_debug.inrank.recorder.wrapping import wrap
        def call(step):
            try:
                return wrap(lambda: "returned", step)()
            except OSError as error:
                return [place.name for place in traceback.extract_tb(error.__traceback__)]
        def as_ours(text):
            return eval(compile(text, wrap.__code__.co_filename, "eval"))
        for text in {list(HANDLERS.values())}:
            exec(compile(text, {file!r}, "exec"))
            signal.signal(signal.SIGUSR1, handler)
            print(call(as_ours("lambda _: signal.raise_signal(signal.SIGUSR1)")))
        print(call(as_ours("lambda _: os.stat('/no/such/file')")))
    """
    assert run(tmp_path, source).stdout.splitlines() == [*["['call', 'handler']"] * 3, "returned"]


def test_sys_exit_can_be_mocked_and_inspected(tmp_path):
    source = """
        import inspect, pickle, sys, weakref
        from unittest import mock
        with mock.patch("sys.exit", autospec=True) as fake:
            sys.exit(), sys.exit(2)
        print(fake.mock_calls, type(fake).__name__, hasattr(fake, "x"))
        print(sys.exit, dir(sys.exit), inspect.isbuiltin(sys.exit), inspect.signature(sys.exit))
        print(pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
        print(type(sys.exit), weakref.ref(sys.exit)() is sys.exit, sys.exit.__doc__)
        class Tool:
            leave = sys.exit
        Tool().leave(5)
    """
    assert run_both(tmp_path, source).status == 5


HELPERS = """
import atexit, sys
class Local:
    def __del__(self):
        print("freed")
def leave():
    local = Local()
    atexit.register(print, "exit handler")
    sys.exit(2)
def caught():
    try:
        leave()
    except SystemExit:
        pass
    print("went on")
"""
ENDS = ["pass", "sys.exit(0)", "exit(3)", "leave()", "1 / 0", "raise SystemExit", "caught()"]


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("how", [(), ("-m", "job")], ids=["script", "-m"])
def test_files_left_open_are_closed_in_the_same_order(tmp_path, how, end):
    source = """
        import gzip, lzma, sys, zipfile
        metrics, samples = gzip.open("m.gz", "wt"), lzma.open("s.xz", "wt")
        archive = zipfile.ZipFile("a.zip", "w")
        metrics.write("loss,0.1"), samples.write("hello"), archive.writestr("a", "b")
    """
    if end in ("leave()", "caught()"):  # in a module: a function here would keep these globals
        source += "    from helpers import leave, caught\n    "
        (tmp_path / "helpers.py").write_text(HELPERS)
    sizes = []
    for recorded in (False, True):
        job = run(tmp_path, f"{source}    {end}", (sys.executable, *how), recorded=recorded)
        files = [(tmp_path / name).stat().st_size for name in ("m.gz", "s.xz", "a.zip")]
        sizes.append((job.seen, files))
    assert sizes[0] == sizes[1]


def test_the_jobs_modules_may_shadow_standard_ones(tmp_path):
    for name in ("json", "struct", "mmap", "ctypes", "opcode", "operator", "collections", "re"):
        (tmp_path / f"{name}.py").write_text(f"print('the job imports its {name}')")
    source = """
        import sys
        import struct
        if "_hvd_debug" in sys.modules:
            from _hvd_debug.inrank.recorder.startup import record_startup
            record_startup(lambda: None, "library", "start")()
        import mmap, operator
        print(struct is sys.modules["struct"])
        sys.exit(3)
    """
    (recorded,) = run_both(tmp_path, source, (sys.executable, "-s")).recorded()
    assert (recorded.recording.started, recorded.ending.exit_code) == (["library"], 3)


def test_only_what_no_file_can_shadow_is_imported_openly():
    """It also keeps the start of a rank short."""
    allowed = {*sys.builtin_module_names, "__future__", "os", "posixpath"}
    allowed |= {"_frozen_importlib", "_frozen_importlib_external"}
    for file in (ROOT / "daemon/hvd_debug_daemon/inrank").rglob("*.py"):
        nodes = [ast.parse(file.read_text())]
        for node in nodes:
            if isinstance(node, ast.Import):
                assert {alias.name for alias in node.names} <= allowed, file
            elif isinstance(node, ast.ImportFrom):
                assert node.level or node.module in allowed, file
            elif not ast.unparse(node).startswith(("with PrivateImports", "if TYPE_CHECKING")):
                nodes += [one for one in ast.iter_child_nodes(node) if isinstance(one, ast.stmt)]


def test_a_long_message_keeps_both_its_ends(tmp_path):
    source = "raise OSError('first\\n' + 'a stack frame\\n' * 1000 + 'the real error')"
    (recorded,) = run(tmp_path, source).recorded()
    first, *middle, last = recorded.ending.message.splitlines()
    assert (first, set(middle), last) == ("first", {"a stack frame", "…"}, "the real error")
    assert len(recorded.ending.message) < 4100


def test_coverage_measures_the_same_files(tmp_path):
    source = """
        import sys
        if "_hvd_debug" in sys.modules: from _hvd_debug.inrank.recorder import ring
        sys.exit(0)
    """
    job = run_both(tmp_path, source, (sys.executable, "-m", "coverage", "run"))
    measured = coverage.CoverageData(tmp_path / ".coverage")
    measured.read()
    assert (job.status, measured.measured_files()) == (0, {str(tmp_path / "job.py")})

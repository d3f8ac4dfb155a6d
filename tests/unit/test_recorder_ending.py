"""How a Python's end is written down, and that the Python cannot tell."""

import sys

import pytest

from tests.recorded import run, run_both


def ending_of(job):
    (recorded,) = job.recorded()
    return recorded.ending


def own_places(ending):
    return [(frame.function, frame.line) for frame in ending.frames if frame.own]


def test_an_uncaught_exception_keeps_its_traceback(tmp_path):
    ending = ending_of(run_both(tmp_path, "def step():\n    1 / 0\nstep()"))
    assert (ending.exception, ending.message) == ("ZeroDivisionError", "division by zero")
    assert own_places(ending) == [("<module>", 3), ("step", 2)]


def test_the_job_may_replace_the_exception_hook(tmp_path):
    source = """
        import sys
        print(sys.excepthook is sys.__excepthook__)
        sys.excepthook = lambda *error: None
        raise KeyError("shard")
    """
    assert ending_of(run_both(tmp_path, source)).exception == "KeyError"


@pytest.mark.parametrize(
    ("call", "code"),
    [("sys.exit()", 0), ("sys.exit(3)", 3), ("sys.exit('no data')", 1), ("exit(4)", 4)],
)
def test_an_exit_has_its_code_and_place(tmp_path, call, code):
    job = run_both(tmp_path, f"import sys\ndef leave():\n    {call}\nleave()")
    ending = ending_of(job)
    assert job.status == ending.exit_code == code
    assert ending.orderly and not ending.exception
    assert own_places(ending)[-1] == ("leave", 3)


def test_an_exit_from_an_error_handler_is_due_to_the_error(tmp_path):
    source = "import sys\ntry:\n    int('x')\nexcept ValueError:\n    sys.exit(2)"
    ending = ending_of(run_both(tmp_path, source))
    assert (ending.exception, ending.exit_code) == ("ValueError", 2)
    assert own_places(ending) == [("<module>", 3)]


def test_what_the_job_caught_did_not_end_it(tmp_path):
    source = """
        import code, sys, traceback
        try:
            sys.exit(2)
        except SystemExit:
            traceback.print_exc()
        code.InteractiveInterpreter().runsource("1 / 0")
    """
    ending = ending_of(run_both(tmp_path, source))
    assert ending.orderly and not ending.exception and not ending.HasField("exit_code")


@pytest.mark.parametrize(("then", "code"), [("raise", 2), ("start()", 0)])
def test_a_module_that_communicates_after_its_exit_has_caught_it(tmp_path, then, code):
    source = f"""
        import sys
        from _hvd_debug.inrank.recorder.startup import record_startup
        start = record_startup(lambda: None, "library", "start")
        start()
        try:
            sys.exit(2)
        except SystemExit:
            {then}
    """
    job = run(tmp_path, source, (sys.executable, "-m", "job"))
    assert job.status == ending_of(job).exit_code == code


def test_it_is_written_before_an_exit_handler_can_hang(tmp_path):
    source = "import atexit, os, threading\natexit.register(os._exit, 9)\nraise OSError('disk')"
    job = run_both(tmp_path, source)
    assert (job.status, ending_of(job).message) == (9, "disk")


def test_a_rank_whose_threads_work_on_has_not_ended(tmp_path):
    source = """
        import os, threading
        def train():
            threading.main_thread().join()
            print(os.listdir(os.environ["RECORDER_FOLDER"]))
        threading.Thread(target=train).start()
    """
    job = run(tmp_path, source)
    assert job.stdout == "[]\n"
    assert ending_of(job).orderly


def test_a_forked_child_does_not_end_its_parent(tmp_path):
    source = "import os\nif os.fork() == 0:\n    raise KeyError\nos.wait()\nos._exit(0)"
    assert run_both(tmp_path, source).recorded() == []


@pytest.mark.parametrize("end", ["pass", "sys.exit(1)", "1 / 0"])
def test_an_ending_imports_nothing(tmp_path, end):
    source = f"""
        import os, sys, threading
        def hook(event, arguments):
            if event == "import" and arguments[0] in ("json", "opcode", "ctypes"):
                os.write(1, b"imported")
        sys.addaudithook(hook)
        {end}
    """
    job = run_both(tmp_path, source)
    assert ending_of(job).orderly and not job.stdout


def test_a_missing_folder_does_no_harm(tmp_path):
    job = run(tmp_path, "import sys\nprint('done')\nsys.exit(4)", folder=tmp_path / "gone")
    assert job.seen == (4, ["done"], "")

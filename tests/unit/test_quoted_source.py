"""Quoted source keeps its code, names and paths, and loses its comments and other strings."""

import pytest

from tests.unit.redacting import assert_kept, job, redacted


def shown(text, **more):
    cleaned = redacted(job(source=text.split("\n"), **more)).snapshot
    assert_kept(cleaned)
    [stack] = cleaned.parts.stacks.values()
    return "\n".join(stack.frames[0].context).replace("[redacted]", "?")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sleep(9)  # it's Heron5Maple", "sleep(9)"),
        ("while a:\n    # walnut\n    f(n // 2)", "while a:\n    #\n    f(n // 2)"),
        ('print("+ curl -u bob:Heron5Maple # x")', 'print("?")'),
        ("""print("cmd ['sshpass', '-p', 'walnut']")""", 'print("?")'),
        ('db.execute("select count(*) from t where a = 3")', 'db.execute("?")'),
        ('system("upload -n 4 -p walnut")', 'system("upload -n 4 -p ?")'),
        ('run(["sshpass", "-p", "walnut"], tag="acorn")', 'run(["sshpass", "-p", "?"], tag="?")'),
        ('f("one \\" walnut", x)', 'f("?", x)'),
        ('f("cut off at waln', 'f("?'),
        ('f("""\n  walnut\n""")\ng()', 'f("""?\n\n""")\ng()'),
        ('f("""\n  walnut', 'f("""?\n'),
        ('  the end of walnut\n  """\ng()', '?\n"""\ng()'),
        ("#include <a.h>\nif (!x) f(); // walnut", "#include <a.h>\nif (!x) f();"),
        ("f(); /* wal\nnut */ g();", "f();\n g();"),
        (" * walnut\n */\ng();", "//\n\ng();"),
        ("f();\ng()  #walnut", "f();\ng()"),
        ("call mpi_barrier(c, e) ! walnut", "call mpi_barrier(c, e)"),
    ],
)
def test_comments_and_strings_stay_on_the_host(source, expected):
    assert shown(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        'hvd.allreduce(batch["labels"], name=f"grad.{i}")',
        'open(f"/data/shard-{rank}.bin", "rb")',
        'if __name__ == "__main__" and os.getenv("LOCAL_RANK") != "0":',
        'dist.init_process_group("nccl", **{"timeout": t})',
    ],
)
def test_names_and_paths_stay(source):
    assert shown(source) == source


def test_a_name_that_is_a_hidden_argument_is_hidden_too():
    output = "+ curl -u bob:Heron5Maple /x"
    assert shown('table["Heron5Maple"]', output=output) == 'table["?"]'


def test_a_message_is_hidden_in_a_tracebacks_source_but_not_where_it_is_raised():
    lines = ['  File "a.py", line 3, in f', '    raise E("bad batch")', "E: bad batch"]
    lines += ['  File "<string>", line 1, in f', "KeyError: 'labels'"]
    text = "\n".join(lines)
    cleaned = redacted(job(output=text)).snapshot
    assert cleaned.output_tail == text.replace('"bad batch"', '"[redacted]"')

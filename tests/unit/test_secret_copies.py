"""A secret that is found in one place is hidden in every other."""

import pytest

from hvd_debug_proto.parts import keys
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.unit import planted_secrets as planted
from tests.unit.redacting import SECRET, assert_hidden, job, redacted


@pytest.mark.parametrize(
    "name",
    """HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN PGPASSWORD
    MYSQL_PWD DB_PASS _HOROVOD_SECRET_KEY SLURM_JWT GITHUB_TOKEN_RW COMET_KEY api_key myAuthToken
    SENTRY_DSN SLACK_WEBHOOK_URL AZURE_STORAGE_CONNECTION_STRING GITHUB_PAT""".split(),  # noqa: SIM905
)
def test_a_secret_variable_is_hidden_wherever_its_value_recurs(name):
    for value in (SECRET, "hunter2", "swordfish", "pa$$ w'rd\"!"):
        assert_hidden(job({name: value, "OTHER": f"x/{value}"}, output=f"using {value}.\n"), value)


@pytest.mark.parametrize(
    "command",
    [
        ["train.py", "--token", SECRET],
        ["train.py", f"--hf-token={SECRET}"],
        ["train.py", "--wandb_key", SECRET],
        ["train.py", "--password", f"-{SECRET}"],
        ["train.py", f"--password=two words {SECRET}"],
        ["train.py", f"logger.api_key={SECRET}"],
        ["train.py", "--config", f'{{"lr": 1, "secret": "{SECRET}"}}'],
        ["mpirun", "-x", f"HF_TOKEN={SECRET}"],
        ["mpirun", "-genv", "HF_TOKEN", SECRET],
        ["sh", "-c", f"cd /job && python train.py --token {SECRET} --lr 1"],
        ["sh", "-c", f"env A=1 API_KEY='{SECRET}' python train.py"],
    ],
)
def test_a_secret_argument_is_hidden_wherever_it_recurs(command):
    assert_hidden(job(command=command))


def test_a_secret_is_hidden_where_a_long_line_was_cut_within_it():
    assert_hidden(job({"TOKEN": SECRET}, source=["x" * 230 + SECRET[:10]]), SECRET[:10])


def test_a_secret_of_our_own_environment_is_hidden_when_no_rank_could_be_read(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert_hidden(Snapshot(output_head=f"401 for {SECRET}"))


def test_a_secret_is_hidden_when_printed_escaped():
    cleaned = redacted(job({"PASSWORD": 'a/b c"d1'}, output='a%2Fb%20c%22d1 a/b c\\"d1')).snapshot
    assert cleaned.output_tail == "[redacted] [redacted]"


def test_a_password_that_is_a_common_word_does_not_wreck_the_evidence():
    cleaned = redacted(job({"PASSWORD": "allreduce"}, pending=["allreduce.bias"])).snapshot
    assert [list(names.names) for names in cleaned.parts.names.values()] == [["allreduce.bias"]]
    assert cleaned.parts.variables[cleaned.reports[0].environment].values == {
        "PASSWORD": "[redacted]"
    }


def test_keys_say_nothing_about_the_secret():
    one, other = job({"PASSWORD": "first-guess"}), job({"PASSWORD": "second-guess"})
    assert set(keys(one.parts)) != set(keys(other.parts))
    assert redacted(one).snapshot == redacted(other).snapshot


def test_a_named_secret_in_a_variable_or_a_command_is_hidden_there_and_in_the_output():
    for form in planted.VARIABLES:
        given = form.replace("SECRET", "hunter2")
        assert_hidden(job(dict([given.split("=", 1)]), output=given), "hunter2")
    for form in planted.COMMANDS:
        given = form.replace("SECRET", "hunter2")
        assert_hidden(job(command=given.split(), output=given), "hunter2")


@pytest.mark.parametrize("secret", ["hunter2", "Tr0ub4dor@x!"])
def test_a_named_secret_in_source_is_hidden_there_and_in_the_output(secret):
    for form in planted.SOURCE:
        lines = form.replace("SECRET", secret).split("\n")
        assert_hidden(job(source=lines, output=f"at /x/{secret}/y"), secret)


def test_a_value_with_colour_inside_is_hidden_and_so_is_its_plain_copy():
    output = "api_key=\x1b[35mabc\x1b[0m-\x1b[1;36m12345\x1b[0m and abc-12345"
    cleaned = redacted(job(output=output)).snapshot
    assert cleaned.output_tail == "api_key=\x1b[35m[redacted]\x1b[0m and [redacted]"


def test_a_secret_in_a_logged_traceback_is_hidden_in_its_message_and_the_error_stays():
    snapshot = Snapshot()
    lines = [f'    login(token="{SECRET}")  # walnut', "KeyError: 'labels'"]
    snapshot.output.failures.add(message=f"could not log in with {SECRET}", traceback=lines)
    [failure] = assert_hidden(snapshot).output.failures
    assert failure.message == "could not log in with [redacted]"
    assert failure.traceback == ['    login(token="[redacted]")', "KeyError: 'labels'"]


def test_what_only_the_last_of_many_ranks_holds_is_hidden():
    snapshot = Snapshot(output_tail=f"using {SECRET}")
    for rank in range(1100):
        report = snapshot.reports.add(launcher_variables={"PMI_RANK": str(rank)})
        report.process.command.extend(["train.py", "--rank", str(rank)])
    report.children.add(command=["upload", "--token", SECRET])
    cleaned = assert_hidden(snapshot)
    assert cleaned.reports[:-1] == snapshot.reports[:-1]

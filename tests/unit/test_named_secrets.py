"""What follows a secret's name is hidden, and evidence that only looks like that stays."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit import planted_secrets as planted
from tests.unit.redacting import SECRET, assert_hidden, assert_kept, job, raising, redacted


@pytest.mark.parametrize(
    "line",
    [
        "postgres://alice:{}@db:5432/runs",
        "redis://:{}@cache",
        "https://{}@github.com/org/repo.git",
        "https://store/blob?sv=1&sig={}&se=2",
        "https://s3/x?X-Amz-Signature={}",
        "Namespace(lr=0.1, hf_token='{}', seed=1)",
        '{{"api_key": "{}"}}',
        '{{\\"password\\": \\"{}\\"}}',
        "[1,0]<stdout>:password: {}",
        "export DB_PASSWORD={}",
        "Authorization: Bearer {}",
        "['train.py', '--token', '{}']",
        "Server=db;Password={};Port=1",
        "\x1b[1mTOKEN={}\x1b[0m",
    ],
)
def test_a_secret_in_the_output_is_hidden_there_and_where_it_recurs(line):
    assert_hidden(job(output=f"{line.format(SECRET)}\nand again {SECRET}\n"))


@pytest.mark.parametrize(
    "line",
    [
        'wandb.login(key="{}")',
        "TOKEN = '{}'",
        'os.environ["HF_TOKEN"] = "{}"',
        'password: str = "{}"',
        'token = os.environ.get("HF_TOKEN", "{}")',
        'os.system("login --token {}")',
    ],
)
def test_a_secret_in_a_source_line_is_hidden(line):
    assert_hidden(job(source=[line.format(SECRET)]))


def test_settings_that_only_sound_secret_are_kept():
    environment = {
        "TOKENIZERS_PARALLELISM": "false",
        "KMP_AFFINITY": "granularity=fine,scatter",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "MAX_TOKENS": "131072",
        "PWD": "/job/train",
        "SSH_AUTH_SOCK": "/tmp/agent.1234",
        "TOKEN_FILE": "/run/token",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/google/key.json",
        "PMIX_SERVER_URI": "123.0;tcp4://127.0.0.1:4000",
        "PMI_KEYLEN_MAX": "64",
    }
    command = "train.py --max-tokens 512 --use_auth_token --token-file /run/token"
    assert_kept(job(environment, command.split()))
    assert_kept(job(command=["sh", "-c", command]))


def test_tensor_names_messages_and_code_are_kept():
    output = """\
1: [allreduce.attention.key.weight, allreduce.cls_token, allreduce.token_embedding.weight]
Timed out initializing process group for key: store_based_barrier_key:1 (world_size=4)
Waiting in store based barrier, rank: 0, key: store_based_barrier_key:1 (worker_count=3)
KeyError: 'labels'  tokens: 1234567  tokens_per_second=81234.5  forward_pass=0.123s
    login(token=args.token, password=password)
"""
    source = [
        "token = next(batches)",
        "self.key = nn.Linear(8, 8)",
        'password = os.environ["DB_PASSWORD"]',
        "connect(password=pw, token=hub_token)",
        'if token == "</s>":',
        'sorted(rows, key=lambda row: row["timestamp"])',
    ]
    pending = ["attention.key.weight", "embeddings/cls_token:0", "secret_layer.bias"]
    assert_kept(job(output=output, source=source, pending=pending))


PLACES = {
    "output": (planted.OUTPUT, lambda form: job(output=f"step 1\n{form}\nstep 2\n")),
    "exception": (planted.OUTPUT, raising),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("secret", ["hunter2", "Tr0ub4dor@x!"])
def test_a_secret_in_an_awkward_form_is_hidden_and_nothing_else(place, secret):
    forms, snapshot_with = PLACES[place]
    for form in forms:
        cleaned = redacted(snapshot_with(form.replace("SECRET", secret))).snapshot
        assert cleaned == snapshot_with(form.replace("SECRET", "[redacted]")), form


def test_a_hidden_secret_is_not_found_again():
    for forms, snapshot_with in PLACES.values():
        for form in forms:
            assert_kept(snapshot_with(form.replace("SECRET", "[redacted]")))


def test_ordinary_text_that_resembles_those_forms_is_kept():
    assert_kept(job(output="\n".join(map("=".join, planted.ORDINARY_VARIABLES.items()))))
    for command in planted.ORDINARY_COMMANDS:
        assert_kept(job(output=command))
    for text in planted.ORDINARY_TEXT:
        assert_kept(job(output=text))
    for source in planted.ORDINARY_SOURCE:
        assert_kept(job(source=source.split("\n")))


PIECES = ["password", "token", "hunter2", "\x1b[0m", "....", "</", "\\n", *"=: \n|'\"<>,(@\\"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_source_keeps_its_number_of_lines(text):
    lines = text.split("\n")
    [stack] = redacted(job(source=lines)).snapshot.parts.stacks.values()
    assert len(stack.frames[0].context) == len(lines)


@pytest.mark.parametrize(
    "form",
    [
        "sshpass -p '{}' ssh node1 'echo hi'",
        'docker login -u me -p "{}" example.org',
        "mysql -u root -p'{}' runs",
        "curl -u 'me:{}' example.org",
    ],
)
def test_a_password_with_spaces_is_hidden_whole_in_output_and_in_a_command(form):
    given = form.format("correct horse battery")
    for word in ("correct", "horse", "battery"):
        assert_hidden(job(output=given), word)
        assert_hidden(job(command=shlex.split(given)), word)


@pytest.mark.parametrize("form", ["> Cookie: {}\n> Accept: */*", "sent 'cookie: {}' to it"])
def test_every_cookie_of_a_header_is_hidden(form):
    cleaned = redacted(job(output=form.format(f"lang=en; theme=dark; sid={SECRET}"))).snapshot
    assert cleaned.output_tail == form.format("[redacted]")

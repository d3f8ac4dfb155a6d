"""Secrets that their form or their place in a URL gives away."""

import pytest

from tests.unit.redacting import SECRET, assert_hidden, assert_kept, job, redacted


@pytest.mark.parametrize(
    "token",
    [
        "hf_" + "aB3" * 12,
        "ghp_" + "aB3" * 12,
        "sk-proj-" + "aB3" * 12,
        "AKIA" + "A1" * 8,
        "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + "." + "c" * 12,
        "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIB\n-----END RSA " + "PRIVATE KEY-----",
    ],
)
def test_a_well_known_token_is_hidden_without_a_name(token):
    cleaned = assert_hidden(job(output=f"before {token} after"), token)
    assert cleaned.output_tail == "before [redacted] after"


def test_a_password_with_unescaped_punctuation_in_a_url_is_hidden_whole():
    cleaned = redacted(job(output="https://alice:a/b@c:d@example.org/x")).snapshot
    assert cleaned.output_tail == "https://alice:[redacted]@example.org/x"


@pytest.mark.parametrize(
    "form",
    [
        "Authorization: token {}",
        "authorization: bearer {}",
        "Authorization: ApiKey {}",
        "curl -ume:{} localhost",
        "curl --user=me:{} localhost",
        "docker login -u me -p{}",
        "cannot reach postgres://me:{}…",
        "cannot reach postgres://me:{}@…",
    ],
)
def test_a_credential_is_hidden_in_its_other_spellings_and_in_a_cut_url(form):
    assert_hidden(job(output=form.format("hunter2hunter2")), "hunter2")


def test_a_pgp_private_key_is_hidden():
    label = "PGP PRIVATE KEY BLOCK"
    assert_hidden(job(output=f"-----BEGIN {label}-----\n{SECRET}\n-----END {label}-----"))


@pytest.mark.parametrize("url", ["tcp://node1:295…", "http://node1:80/a…", "tcp://[fe80::1]:2…"])
def test_a_cut_url_without_a_password_stays(url):
    assert_kept(job(output=url))


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ("postgresql+psycopg2://me:{}@db/runs", f"8080/{SECRET}"),
        ("redis://:{}@cache", f"12/{SECRET}"),
        ("https://me:{}@example.org", f"7/{SECRET}"),
        ("https://me:{}@example.org", f"123456/{SECRET}"),
    ],
)
def test_a_password_that_starts_like_a_port_is_hidden(form, password):
    cleaned = assert_hidden(job(output=form.format(password)))
    assert cleaned.output_tail == form.format("[redacted]")


@pytest.mark.parametrize(
    "url",
    [
        "http://tracker:8080/users/alice@example.org",
        "http://{host}:8080/users/alice@example.org",
        "git+https://forge:8443/org/repo.git@main",
        "git+ssh://forge:22/org/repo.git@v1",
        "docker://registry:5000/train@sha256:0123abcd",
        "hdfs://namenode:8020/user/alice@REALM",
        "postgres://db:5432/runs",
    ],
)
def test_a_port_and_a_path_are_no_password(url):
    assert_kept(job(output=url))

"""--anonymize replaces who and where, consistently, and keeps what a diagnosis needs."""

import re
from collections.abc import Mapping
from ipaddress import ip_interface

import pytest
from google.protobuf.message import Message

from hvd_debug.errors import HvdDebugError
from hvd_debug.privacy import identities, redaction
from hvd_debug_proto.parts import add_variables
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.unit.redacting import redacted


def job(output="", hosts=("gpu1.lab.example.edu", "gpu11"), user="asmith", **environment):
    snapshot = Snapshot(output_tail=output)
    for rank, host in enumerate(hosts):
        snapshot.reports.add(
            identity={"rank": rank, "host": host, "user": user},
            environment=add_variables(snapshot.parts, environment),
            versions=add_variables(snapshot.parts, {"nvidia-cudnn-cu12": "8.9.2.26"}),
        )
    return snapshot


def anonymized(snapshot):
    cleaned = redacted(snapshot, anonymize=True).snapshot
    again = redacted(cleaned, anonymize=True)
    assert (again.snapshot, again.removed) == (cleaned, [])
    return cleaned


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpu1 gpu11 gpu111 gpu1.lab.example.edu", "host-1 host-2 gpu111 host-1"),
        ("gpu11.ib.example.edu:22 gpu11.log", "host-2:22 host-2.log"),
        ("\x1b[32mgpu11\x1b[0m", "\x1b[32mhost-2\x1b[0m"),
        ("/home/asmith/train.py /scratch/asmith/x", "/home/user-1/train.py /scratch/user-1/x"),
        ("/home/bjones/data and bjones", "/home/user-2/data and user-2"),
        ("mail carol@example.com", "mail user-2@host-3"),
        ("dgx07:41:52 [0] NCCL INFO on dgx07", "host-3:41:52 [0] NCCL INFO on host-3"),
        ("[dgx07:04152] http://wiki.corp.net/x", "[host-3:04152] http://host-4/x"),
        ("10.3.4.5:29500 and 10.3.4.5.", "240.0.0.1:29500 and 240.0.0.1."),
        ("MASTER=10.3.4.5", "MASTER=240.0.0.1"),
        ("[fe80::a00:27ff:fe4e:66a1]:22", "[2001:db8::1]:22"),
        ("ether 08:00:27:4e:66:a1", "ether 02:00:00:00:00:01"),
    ],
)
def test_identities_in_text_are_replaced(line, expected):
    assert anonymized(job(line)).output_tail == expected


def test_what_identifies_nobody_is_kept():
    text = (
        "127.0.0.1 0.0.0.0 ::1 255.255.255.0 localhost 12:30:45 x[1::2] std::bad_alloc a@b.t() "
        "libcudnn.so.8.9.2.26 cudnn version 8.9.2.26 https://github.com/horovod [train.py:1234]"
    )
    cleaned = anonymized(job(text, CUDNN_VERSION="8.9.2.26"))
    assert cleaned.output_tail == text
    assert str(cleaned).count("8.9.2.26") == 4


def test_neighbours_stay_in_one_subnet_and_strangers_apart():
    real = ["10.3.4.5", "10.3.4.200", "10.3.9.5", "10.3.200.5", "172.17.0.1"]
    stand_ins = anonymized(job(" ".join(real))).output_tail.split()
    assert not set(real) & set(stand_ins)
    for prefix in (16, 20, 24, 32):
        before, after = (
            [ip_interface(f"{address}/{prefix}").network for address in addresses]
            for addresses in (real, stand_ins)
        )
        assert list(map(before.index, before)) == list(map(after.index, after))


def test_hosts_and_homes_are_found_in_variables_and_the_launch_command():
    snapshot = job(
        "/nfs/people/17/run on login3",
        HOME="/nfs/people/17",
        SLURM_SUBMIT_HOST="login3",
        SLURM_JOB_NODELIST="rack[01-04]",
        SUDO_USER="bjones",
    )
    snapshot.job.command.extend(["horovodrun", "-H", "gpu11:4,spare:4"])
    found = redacted(snapshot, anonymize=True)
    text = str(found.snapshot)
    assert not [w for w in ("people", "login3", "rack", "bjones", "spare", "gpu1") if w in text]
    assert found.removed[1:] == ["9 host names", "2 user names", "2 folders", "home folders"]


def test_common_words_are_replaced_only_where_they_name_a_host_or_user():
    cleaned = anonymized(job("root rank of worker /root/x", hosts=["worker"], user="root"))
    identity = cleaned.reports[0].identity
    assert (identity.host, identity.user) == ("host-1", "user-1")
    assert cleaned.output_tail == "root rank of worker /home/user-1/x"


def test_different_hosts_stay_different():
    hosts = ["n1.east.example.org", "n1.west.example.org", "host-1", "10.0.0.1", "n1"]
    assert len({each.identity.host for each in anonymized(job(hosts=hosts)).reports}) == 5


def test_the_paths_of_scripts_are_replaced_and_their_checksums_kept():
    snapshot = job()
    snapshot.reports[0].scripts = add_variables(
        snapshot.parts, {"/home/asmith/secret.py": "c0ffee"}
    )
    cleaned = anonymized(snapshot)
    scripts = cleaned.parts.variables[cleaned.reports[0].scripts].values
    assert scripts == {"/home/user-1/secret.py": "c0ffee"}


def test_a_folder_that_only_a_scripts_path_names_is_replaced():
    snapshot = job()
    snapshot.reports[0].scripts = add_variables(snapshot.parts, {"/site/falcon/a.py": "c0ffee"})
    assert "falcon" not in str(anonymized(snapshot))


def test_the_folder_of_a_log_is_replaced_and_its_name_kept():
    snapshot = Snapshot()
    snapshot.output.failures.add(log_name="/site/falcon/stderr")
    assert anonymized(snapshot).output.failures[0].log_name == "/dir-1/stderr"


def test_nothing_is_replaced_unless_asked():
    snapshot = job("gpu11 /home/asmith 10.3.4.5")
    assert redacted(snapshot).snapshot == snapshot


def test_a_failure_in_a_log_is_anonymized():
    snapshot = Snapshot()
    snapshot.output.failures.add(message="rank 1 on node gpu7 died in /home/asmith/a.py; see gpu7")
    [failure] = anonymized(snapshot).output.failures
    assert failure.message == "rank 1 on node host-1 died in /home/user-1/a.py; see host-1"


def test_too_many_names_are_an_error_and_not_left_in(monkeypatch):
    monkeypatch.setattr(identities, "_MAX_NAME_CHARACTERS", 100)
    with pytest.raises(HvdDebugError, match="too many host and user names"):
        redacted(job(hosts=[f"gpu{number}" for number in range(50)]), anonymize=True)


def fill(message, text):
    """Put `text` in every string of the schema, and return how many there are."""
    count = 0
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name in redaction._VOCABULARY:
            continue
        if isinstance(value, str):
            setattr(message, field.name, text)
        elif isinstance(value, Mapping):
            key, inner = field.message_type.fields
            if inner.type == field.TYPE_MESSAGE:
                count += fill(value["key"], text)
                continue
            if inner.type != field.TYPE_STRING or key.type != field.TYPE_STRING:
                continue
            value["NAME"] = text
        elif field.type == field.TYPE_STRING:
            value.append(text)
        else:
            if field.type == field.TYPE_MESSAGE:
                count += fill(value if isinstance(value, Message) else value.add(), text)
            continue
        count += 1
    return count


def test_every_string_of_the_schema_is_redacted_and_anonymized():
    snapshot = Snapshot()
    assert fill(snapshot, "token=q7Zp2mVx9Lk4 in /home/asmith on node gpu7") > 100
    cleaned = str(redacted(snapshot, anonymize=True).snapshot)
    assert not [word for word in ("q7Zp2mVx9Lk4", "asmith", "gpu7") if word in cleaned]


def test_every_host_of_a_slurm_range_is_replaced():
    snapshot = job("gpu03 gpu07 gpu05, spare2, lost big[008-009] big009 x[1-3]", hosts=["gpu01"])
    snapshot.reports[0].launcher_variables["SLURM_JOB_NODELIST"] = "gpu[01-04,07]"
    snapshot.job.command.extend(["srun", "--nodelist=spare[1-2]"])
    cleaned = anonymized(snapshot)
    assert re.sub(r"host-\d+", "H", cleaned.output_tail) == "H H gpu05, H, lost H H x[1-3]"
    assert not re.search(r"gpu\[|spare", str(cleaned))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[atlas:04152] atlas left atlas_loss", "[host-3:04152] host-3 left atlas_loss"),
        ("PID 29 RUNNING AT vm\nvm left", "PID 29 RUNNING AT host-3\nhost-3 left"),
        ("a:41:52 [0] NCCL INFO a ring", "host-1:41:52 [0] NCCL INFO a ring"),
        (
            "srun: error: compute: task 1 cannot compute",
            "srun: error: host-2: task 1 cannot compute",
        ),
    ],
)
def test_a_short_host_name_is_replaced_and_ordinary_words_are_not(line, expected):
    assert anonymized(job(line, hosts=["a", "compute"])).output_tail == expected


def test_no_folder_of_the_machine_is_left():
    library = "/site/envs/acme/lib/python3.9/site-packages/torch/a.py"
    snapshot = job(f"{library} /site/falcon/a.py /usr/bin/env", PATH="/site/envs/acme/bin:/usr/bin")
    snapshot.reports[0].process.working_directory = "/site/falcon"
    cleaned = anonymized(snapshot)
    assert not re.search("/site/|acme|falcon", str(cleaned))
    expected = "/D/lib/python3.9/site-packages/torch/a.py /D/a.py /usr/bin/env"
    assert re.sub(r"dir-\d+", "D", cleaned.output_tail) == expected


@pytest.mark.parametrize(
    "host",
    """lustre-mds3.acme-lab.internal:988 login.acme.edu nas.acme.lan:/export head.acme.ac.uk
    mds3.acme.net store.acme.zone:9000 acme.local:2049""".split(),  # noqa: SIM905
)
def test_a_qualified_host_name_is_replaced_wherever_it_stands(host):
    port = "".join(host.partition(":")[1:])
    assert anonymized(job(f"no {host} here")).output_tail == f"no host-3{port} here"


def test_files_modules_and_attributes_are_no_hosts():
    text = """torch.distributed.elastic threading.local self.encoder.net model.encoder.net tf.io
    model-1.ckpt.index my.train.py:1234 layer1.conv.fc dense.kernel.grad:0 libmpi.so.40 a.org()"""
    assert anonymized(job(text)).output_tail == text


def test_a_name_after_a_written_out_line_break_gets_its_usual_stand_in():
    line = r"failed\n{0}:41:41 [0] NCCL INFO\t{0} and {0}"
    assert anonymized(job(line.format("kestrel07"))).output_tail == line.format("host-3")

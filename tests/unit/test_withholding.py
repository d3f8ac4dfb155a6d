"""Only what is known to be harmless leaves the host, and reports still say what differs."""

import re
import shlex

import pytest

from hvd_debug.privacy import for_another_host, redact_command
from hvd_debug_daemon.probes import source
from hvd_debug_proto.parts import add_names, add_variables
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.unit import nameless_secrets as nameless
from tests.unit.redacting import assert_hidden, assert_kept, job, raising, redacted

PLACES = {
    "variable": lambda text: job(dict([text.split("=", 1)])),
    "argument": lambda text: job(command=["python", "train.py", *text.split()]),
    "child": lambda text: job(command=["sh", "-c", f"tool {text}"]),
    "trace": lambda text: job(output=f"[1,0]<stderr>:+ {text}\n"),
    "output": lambda text: job(output=text),
    "exception": raising,
    "source": lambda text: job(source=[text]),
    "path": lambda text: job({"DATA": f"/data/{text}/train"}),
    "operation": lambda text: job(pending=[text]),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_without_a_name_is_hidden(place):
    for form, value in nameless.FIRST[place] + nameless.SECOND[place]:
        if form.startswith(("PS4", "LOGIN_AT")):  # one needs a shell, the other reads as a path
            continue
        assert_hidden(PLACES[place](form.replace("§", value)), value)


def test_our_families_and_harmless_values_stay():
    variables = """KMP_AFFINITY=granularity=fine,compact,1,0 NCCL_SOCKET_IFNAME=^docker0,lo
    NCCL_IB_HCA=mlx5_0:1,mlx5_1:1 OMPI_MCA_btl=^openib SLURM_JOB_ID=48213977 SEED=1234 LR=3e-4
    STEPS=5000000 CONTEXT=1048576 GPUS=0,1 DEBUG=true PATH=/usr/bin:~/bin: CONFIG=conf/a.yaml
    GIT_COMMIT=9fceb02d0ae598e95dc970b74767f19372d61af8
    CUDA_VISIBLE_DEVICES=GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"""
    assert_kept(job(dict(each.split("=", 1) for each in variables.split())))


@pytest.mark.parametrize(
    "line",
    [
        "horovodrun --np 4 -H gpu1:2,gpu2:2 --network-interface eth0 python train.py --lr 0.1",
        "mpirun -np 4 --bind-to core -x NCCL_DEBUG=INFO -x PATH --mca btl ^openib ./solver",
        "srun -N2 -w gpu[01-02] --gres=gpu:8 python -m package.train --backend nccl",
        "bash -c 'cd /job && OMP_NUM_THREADS=1 torchrun --nproc-per-node gpu train.py'",
    ],
)
def test_a_launch_command_stays_whole(line):
    assert_kept(job(command=shlex.split(line), output=f"+ {line}"))


def test_other_values_keep_only_their_names():
    cleaned = redact_command(["train.py", "--model", "resnet", "--tag=first", "-x", "A=b1", "last"])
    assert " ".join(cleaned).replace("[redacted]", "?") == "train.py --model ? --tag=? -x A=? ?"


def test_a_launchers_copy_of_the_arguments_is_withheld():
    assert_hidden(job({"OMPI_ARGV": "marmalade"}), "marmalade")


def test_a_withheld_word_is_hidden_in_the_output_but_not_in_names():
    given = job({"MODEL": "resnet50"}, output="resnet50 at /m/resnet50", pending=["resnet50.fc"])
    cleaned = redacted(given).snapshot
    assert cleaned.output_tail == "[redacted] at /m/resnet50"
    assert cleaned.parts.names == given.parts.names


def test_evidence_that_looks_random_stays():
    output = """commit 9fceb02d0ae598e95dc970b74767f19372d61af8 at 0x00007f3a9c2b41d0
    _ZN4c10d16ProcessGroupNCCL8WorkNCCL4waitEv ncclDevKernel_AllReduce_Sum_bf16_RING_LL
    HorovodAllreduce_gradient_tape_resnet50_conv5_block3_3_bn_FusedBatchNormGradV3_1
    RendezvousTimeoutError on NVIDIA-A100-SXM4-80GB with Meta-Llama-3.1-8B-Instruct"""
    lines = ['hvd.allreduce(x, "loss", name="grad1")', 'for split in ("train", "test"):']
    assert_kept(job(output=output, source=[*lines, 'open("data/a.bin", "rb")']))


def ranks_with(*values, first=0):
    snapshot = Snapshot()
    for rank, value in enumerate(values, first):
        report = snapshot.reports.add(identity={"rank": rank})
        report.environment = add_variables(snapshot.parts, {"MODE": value, "SAME": "marmalade"})
        report.process.command.extend(["train.py", "--mode", value])
    return snapshot


def shown(snapshot):
    tables = [snapshot.parts.variables[report.environment].values for report in snapshot.reports]
    assert {table["SAME"] for table in tables} == {"[redacted]"}
    modes = [table["MODE"] for table in tables]
    assert modes == [report.process.command[-1] for report in snapshot.reports]
    return modes


def test_hidden_values_still_show_which_ranks_differ():
    cleaned = assert_hidden(ranks_with("quick", "careful", "quick"), "careful")
    first, second, third = shown(cleaned)
    assert first == third and {first, second} == {"[redacted-1]", "[redacted-2]"}


def gathered(*salts):
    snapshot = ranks_with("quick")
    for rank, (value, salt) in enumerate(zip(["quick", "careful"], salts), 1):
        sent = for_another_host(ranks_with(value, first=rank), salt)
        assert value not in str(sent)
        snapshot.MergeFrom(for_another_host(sent, salt))  # as through a relay
    return redacted(snapshot).snapshot


def test_they_do_so_across_hosts_and_no_digest_is_left():
    here, alike, other = shown(gathered("5a17", "5a17"))
    assert here == alike and {here, other} == {"[redacted-1]", "[redacted-2]"}


def test_values_with_unlike_salts_are_not_said_to_differ():
    assert set(shown(gathered("5a17", "0123"))) == {"[redacted]"}


def test_operations_that_differ_only_in_a_key_stay_apart():
    snapshot = Snapshot()
    for _ in range(2):
        pending = add_names(snapshot.parts, [f"loss.{nameless.hexadecimal(32)}"])
        snapshot.reports.add().horovod.process_sets.add(pending=pending)
    names = {each.names[0] for each in redacted(snapshot).snapshot.parts.names.values()}
    assert names == {"loss.[redacted-1]", "loss.[redacted-2]"}


def test_a_scripts_checksum_confirms_no_guess_at_a_password(tmp_path):
    def stored(*texts):
        snapshot, script = Snapshot(), tmp_path / "train.py"
        for text in texts:
            script.write_text(text)
            checksums = source.checksums("self", [str(script)])
            snapshot.reports.add(scripts=add_variables(snapshot.parts, checksums))
        return redacted(snapshot).snapshot

    assert stored("f('first')") == stored("f('second')") != stored("g('first')")
    assert len(stored("f('first')", "f('second')").parts.variables) == 2


@pytest.mark.parametrize("unit", ["\\", "1000,", "a'b c'", "/a:", "+ ", "a[1-2]", "(", "aB/", "x@"])
def test_repetitive_text_takes_no_long_search(unit):
    """A search that backtracked without bound would not end within the test's time limit."""
    text = f'"{unit * 2000}?'
    given = job({"A": text[1:]}, ["sh", "-c", text[1:]], f"+ {text}", [text])
    assert re.search(r"\[redacted", str(redacted(given, anonymize=True).snapshot))


@pytest.mark.parametrize("name", ["OMPI_MCA_site_cred", "NCCL_SITE_WORD", "SLURM_DOOR"])
def test_an_unknown_member_of_our_families_is_withheld(name):
    assert_hidden(job({name: "walrus-pickle-41"}), "walrus-pickle-41")


@pytest.mark.parametrize("name", ["otp", "code", "mfa", "door"])
def test_a_number_that_could_be_a_code_is_withheld(name):
    assert_hidden(job({name.upper(): "482913"}, ["a.py", f"--{name}", "482913"]), "482913")


def test_a_number_that_is_round_or_named_as_a_quantity_stays():
    variables = {"MASTER_PORT": "29517", "WORLD_SIZE": "1537", "NCCL_NEW_KNOB": "4821"}
    assert_kept(job(variables, ["a.py", "--seed", "482913", "--warmup", "2500", "--width", "4096"]))

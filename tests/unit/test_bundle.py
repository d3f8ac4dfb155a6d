"""Bundles are written whole, read back equal, and refused clearly when they are invalid."""

import json
import os
import random
import re
import resource
import shutil
import stat
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug import Diagnosis, open_bundle
from hvd_debug.bundle import layout, read_bundle, write_bundle
from hvd_debug.commands import main
from hvd_debug.diagnosis import diagnose
from hvd_debug.errors import HvdDebugError
from hvd_debug.reports.html import render_html
from hvd_debug.reports.markdown import render_markdown
from hvd_debug.verdict import Finding, Verdict
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.unit.report_samples import hung_job

# Each was written by `hvd-debug bundle --anonymize` for examples/blocked_loader.py. Never edit one.
FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path, snapshot = tmp_path_factory.mktemp("bundle") / "hang.zip", hung_job(4)
    write_bundle(path, snapshot, diagnose(snapshot))
    return path


@pytest.fixture
def bundle(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, changes, method=zipfile.ZIP_DEFLATED):
    files = {**contents(path), **changes}
    changed = path.with_name("changed.zip")
    with zipfile.ZipFile(changed, "w", method, compresslevel=1) as archive:
        for name, data in files.items():
            if data is not None:
                archive.writestr(name, data)
    return changed


@contextmanager
def peak_memory():
    peak = []
    tracemalloc.start()
    try:
        yield peak
    finally:
        peak.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


def show(*arguments):
    return CliRunner().invoke(main, ["show", *map(str, arguments)], catch_exceptions=False)


def test_a_bundle_reads_back_equal_and_is_private(tmp_path):
    bundle = tmp_path / "hang.zip"
    write_bundle(bundle, hung_job(4), diagnose(hung_job(4)))
    assert read_bundle(bundle) == hung_job(4)
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o600
    assert os.listdir(bundle.parent) == ["hang.zip"]


def test_a_bundle_can_be_read_without_us(bundle):
    files = contents(bundle)
    assert b"rank 2" in files["summary.txt"]
    assert json.loads(files["verdict.json"])["findings"][0]["ranks"] == [2]


def test_show_diagnoses_again_and_ignores_the_stored_verdict(bundle):
    result = show(repack(bundle, {"verdict.json": '{"status": "progressing"}'}), "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout)["findings"][0]["ranks"] == [2]


@pytest.mark.parametrize("version", range(1, layout.FORMAT + 1))
def test_a_bundle_of_every_format_is_still_diagnosed(version):
    result = show(FIXTURES / f"bundle-format-{version}.zip", "--json")
    [finding] = json.loads(result.stdout)["findings"]
    assert (finding["kind"], finding["ranks"], finding["activity"]) == ("lagging", [2], "blocked")
    assert (finding["location"]["line"], len(finding["operations"])) == (17, 4)


def test_no_field_of_format_1_has_been_lost():
    path = FIXTURES / "bundle-format-1.zip"
    files = contents(path)
    whole = json.loads(files["snapshot.json"])
    whole["reports"] = [json.loads(line) for line in files["ranks.jsonl"].splitlines()]
    for line in files["parts.jsonl"].splitlines():
        for table, parts in json.loads(line).items():
            whole.setdefault("parts", {}).setdefault(table, {}).update(parts)
    # Unlike the reader, this fails on a field that the schema no longer knows.
    assert read_bundle(path) == ParseDict(whole, Snapshot())


def test_1024_ranks_fit_a_github_attachment(tmp_path):
    """A bundle grows no faster than its ranks, so a sixteenth of them is measured."""
    snapshot, ages = hung_job(64, operations=200), random.Random(1)
    for report in snapshot.reports:
        for number in range(32):
            report.recording.recent.add(name="bcast", sequence=number, age_s=ages.random())
        for each in report.horovod.process_sets:
            each.pending_s[:] = [74 + ages.random() for _ in each.pending_s]
    write_bundle(tmp_path / "large.zip", snapshot, diagnose(snapshot))
    assert (tmp_path / "large.zip").stat().st_size * 16 < 25e6
    assert read_bundle(tmp_path / "large.zip") == snapshot


def test_20000_pending_names_survive_a_bundle_and_every_report(tmp_path):
    names = {f"allreduce.{number}.weight" for number in range(20_000)}
    Diagnosis(hung_job(2, late=[1], operations=len(names))).save(tmp_path / "large.zip")
    found = open_bundle(tmp_path / "large.zip")
    assert set(found.verdict.findings[0].operations) == names
    assert "allreduce.1.weight and 19998 more" in render_markdown(found.verdict, found.snapshot)
    page = render_html(found.verdict, found.snapshot)
    assert set(re.findall(r'<th scope="row" class="mono">(all.*?)<', page)) == names


def test_a_missing_folder_is_a_clear_error(tmp_path):
    with pytest.raises(HvdDebugError, match=r"Cannot write .*No such file"):
        write_bundle(tmp_path / "absent" / "hang.zip", hung_job(4), diagnose(hung_job(4)))


def test_a_write_that_runs_out_of_room_leaves_only_what_was_there(bundle):
    before = bundle.read_bytes()
    script = """
import pathlib, sys
from hvd_debug.bundle import read_bundle, write_bundle
from hvd_debug.diagnosis import diagnose
path = pathlib.Path(sys.argv[1])
write_bundle(path, read_bundle(path), diagnose(read_bundle(path)))
"""
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, bundle],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        capture_output=True,
        text=True,
    )
    assert "HvdDebugError: Cannot write" in result.stderr
    assert os.listdir(bundle.parent) == ["hang.zip"] and bundle.read_bytes() == before


def test_unknown_fields_and_files_are_ignored(bundle):
    ranks = contents(bundle)["ranks.jsonl"].replace(b'{"identity"', b'{"later":[{}],"identity"')
    assert b"later" in ranks
    assert read_bundle(repack(bundle, {"ranks.jsonl": ranks, "later.txt": ""})) == hung_job(4)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("manifest.json", '{"format": 2}', "newer"),
        ("manifest.json", '{"format": "1"}', "names no format"),
        ("manifest.json", None, "has no manifest.json"),
        ("parts.jsonl", None, "has no parts.jsonl"),
        ("parts.jsonl", "", "part that is missing"),
        ("../outside", "", "leads out"),
        ("/outside", "", "leads out"),
        ("a\\..\\outside", "", "leads out"),
        ("snapshot.json", "[" * 200_000, "nested too deeply"),
        ("snapshot.json", "[]", "JSON object"),
        ("snapshot.json", b"\xff\x00junk", "not valid JSON"),
        ("snapshot.json", '{"job": {"world_size": 1000000000000}}', "does not fit"),
        ("snapshot.json", '{"job": {"world_size": 2000000000}}', "world_size is not between"),
        ("snapshot.json", '{"absences": [{"rank": -1}]}', "rank is not between"),
        ("snapshot.json", '{"stall_after_s": "NaN"}', "not a finite"),
        ("snapshot.json", '{"output_tail": "\\ud800"}', "does not fit"),
        ("ranks.jsonl", '{"progress": {"idle_s": "Infinity"}}', "not a finite"),
        ("ranks.jsonl", '{"recording": {"open": [{"peer": -5}]}}', "peer is not between"),
        ("ranks.jsonl", '{"recording": {"groups": [{"sent": {"-1": 1}}]}}', "sent is not between"),
        ("ranks.jsonl", '{"identity": {"rank": 1000000}}\n' * 9000, "too many ranks"),
        ("ranks.jsonl", "{}\n" * 25_001, "25,000 lines, the limit for a file of its size"),
        ("ranks.jsonl", "{}" * 375_001, "375,000 objects"),
        ("ranks.jsonl", '""' * 2_500_001, "2,500,000 strings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_bundle_is_refused_in_one_line(bundle, name, data, reason):
    result = show(repack(bundle, {name: data}))
    assert result.exit_code == 1
    assert reason in result.output and result.output.count("\n") == 1


@pytest.mark.parametrize(("size", "share"), [(71_000, 1 / 8), (1 << 19, 1 / 2), (1 << 30, 1)])
def test_the_limits_grow_with_the_file(size, share):
    assert layout.share_of_limits(size) == share


@pytest.mark.parametrize(
    ("name", "byte", "mebibytes", "reason"),
    [
        ("ranks.jsonl", b" ", 17, "unpacks to more than 16 MiB"),
        ("ranks.jsonl", b" ", 15, "longer than 1 MiB"),
        ("snapshot.json", b" ", 15, "longer than 1 MiB"),
        ("parts.jsonl", b",", 15, "values"),
    ],
)
def test_a_bundle_that_swells_is_refused_in_little_memory(
    bundle, monkeypatch, name, byte, mebibytes, reason
):
    monkeypatch.setattr(layout, "MAX_UNPACKED_BYTES", 8 * 16 * layout.MIB)
    monkeypatch.setattr(layout, "MAX_LINE_BYTES", layout.MIB)
    monkeypatch.setattr(layout, "MAX_VALUES", layout.MIB)
    path = repack(bundle, {name: byte * mebibytes * layout.MIB})
    with peak_memory() as peak, pytest.raises(HvdDebugError, match=reason):
        read_bundle(path)
    assert peak[0] < 8 * layout.MIB


def test_a_page_for_a_million_ranks_takes_little_memory():
    finding = Finding("lagging", [10**6], list(range(30_000)), ["grad"], "likely", "a rank is late")
    verdict = Verdict("hung", None, finding.summary, [finding])
    render_html(Verdict("unknown", None, "loads the templates"), None)
    with peak_memory() as peak:
        page = render_html(verdict, None)
    assert 'data-rank="1000000"' in page and peak[0] < 8 * layout.MIB


@pytest.mark.parametrize("name_length", [9, 30_000], ids=["short list", "huge list"])
def test_a_zip_of_many_files_is_refused(bundle, name_length):
    with pytest.raises(HvdDebugError, match="more than 100 files"):
        read_bundle(repack(bundle, {str(n).zfill(name_length): "" for n in range(101)}))


def test_other_compression_is_refused(bundle):
    with pytest.raises(HvdDebugError, match="Deflate"):
        read_bundle(repack(bundle, {}, zipfile.ZIP_BZIP2))


def test_what_is_no_bundle_is_refused(tmp_path):
    (tmp_path / "job.log").write_text("Missing ranks:\n")
    os.mkfifo(tmp_path / "pipe")
    reasons = {"job.log": "hvd-debug logs", "pipe": "not a file", ".": "not a file", "x": "No such"}
    for name, reason in reasons.items():
        with pytest.raises(HvdDebugError, match=reason):
            read_bundle(tmp_path / name)


def test_a_bundle_cut_off_anywhere_is_refused(bundle):
    for length in range(bundle.stat().st_size - 1, -1, -7):
        os.truncate(bundle, length)
        with pytest.raises(HvdDebugError, match="cut off"):
            read_bundle(bundle)


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_are_refused_or_harmless(original, changes):
    damaged = bytearray(original.read_bytes())
    for place, byte in changes:
        damaged[place * len(damaged) // 1000] = byte
    path = original.with_name("damaged.zip")
    path.write_bytes(damaged)
    with suppress(HvdDebugError):
        assert read_bundle(path) == hung_job(4)


ODD_VALUES = [None, True, -1, 0, 1, 3, 7, 999, 2**31, 10**30, -0.5, 1e11, 1e308, "NaN", "", "x"]
ODD_VALUES += ["\x1b[2J<b>", "\ud800", [], [None], [[]], [0, 0], ["x"], [{}], {}, {"x": {}}]


def places(value):
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=100)
@given(st.data())
def test_odd_values_are_refused_or_reported_on(original, data):
    files = contents(data.draw(st.sampled_from([original, FIXTURES / "bundle-format-1.zip"])))
    name = data.draw(st.sampled_from([layout.RANKS, layout.PARTS, layout.SNAPSHOT]))
    lines = [json.loads(line) for line in files[name].splitlines()]
    choices = list(places(lines))
    holder, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    holder[key] = data.draw(st.sampled_from([*ODD_VALUES, "removed"]))
    if holder[key] == "removed":
        del holder[key]
    changed = repack(original, {**files, name: "".join(f"{json.dumps(x)}\n" for x in lines)})
    result = show(changed, "--markdown", "--anonymize", "--html", os.devnull)
    assert "\x1b" not in result.output
    is_refused = result.exit_code == 1 and "not a usable bundle" in result.output
    assert is_refused or "Written by hvd-debug" in result.output


def test_a_page_that_cannot_be_written_does_not_cost_the_verdict(bundle, tmp_path):
    result = show(bundle, "--html", tmp_path / "absent" / "page.html")
    assert result.exit_code == 1
    assert "HUNG" in result.output and "Cannot write" in result.output

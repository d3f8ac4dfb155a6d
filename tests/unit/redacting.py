"""Small snapshots to redact, and what is asserted of them."""

from types import SimpleNamespace

from hvd_debug.privacy import redact
from hvd_debug_proto.parts import add_names, add_stack, add_variables
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.snapshot_pb2 import Snapshot

SECRET = "q7Zp2mVx9Lk4Tw8r"


def redacted(original, anonymize=False):
    """A redacted copy as `snapshot`, and what was `removed` from it."""
    snapshot = Snapshot()
    snapshot.CopyFrom(original)
    return SimpleNamespace(snapshot=snapshot, removed=redact(snapshot, anonymize=anonymize))


def job(environment=None, command=(), output="", source=(), pending=()):
    snapshot = Snapshot(output_tail=output)
    snapshot.job.command.extend(command)
    report = snapshot.reports.add(environment=add_variables(snapshot.parts, environment or {}))
    report.process.threads.add(stack=add_stack(snapshot.parts, [Frame(context=source)]))
    report.horovod.process_sets.add(pending=add_names(snapshot.parts, pending))
    return snapshot


def assert_hidden(snapshot, secret=SECRET):
    assert secret.encode() in snapshot.SerializeToString()
    found = redacted(snapshot)
    assert secret.encode() not in found.snapshot.SerializeToString()
    assert found.removed and secret not in str(found.removed)
    again = redacted(found.snapshot)
    assert (again.snapshot, again.removed) == (found.snapshot, [])
    return found.snapshot


def assert_kept(snapshot):
    found = redacted(snapshot)
    assert (found.snapshot, found.removed) == (snapshot, [])


def raising(message):
    snapshot = Snapshot()
    snapshot.reports.add().ending.message = message
    return snapshot

"""`run` passing on heavy output, beside a plain pipe."""

import subprocess
import tempfile
import time
import zlib

from benchmarks.common import interleaved, spread
from tests.harness import HVD_DEBUG

MEGABYTES = 500
ROUNDS = 3


def megabytes_per_s(command, checksum):
    start, found = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        while data := process.stdout.read(1 << 20):
            found = zlib.crc32(data, found)
    assert found == checksum, "output was lost or reordered"
    return MEGABYTES / (time.perf_counter() - start)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as log:
        checksum = 0
        for number in range(MEGABYTES):
            chunk = (b"[1,0]<stdout>:step %9d loss=0.4242 images/sec: 1234.5\n" % number * 20_000)[
                : 10**6
            ]
            checksum = zlib.crc32(chunk, checksum)
            log.write(chunk)
        log.flush()
        cat = ["cat", log.name]
        rates = interleaved(
            ROUNDS,
            ours=lambda: megabytes_per_s([HVD_DEBUG, "run", "--", *cat], checksum),
            pipe=lambda: megabytes_per_s(cat, checksum),
        )
    print(f"relay: {spread(rates['ours'], 'MB/s', 0)}; a pipe {spread(rates['pipe'], 'MB/s', 0)}")

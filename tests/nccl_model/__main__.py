"""Prints the share of faults that were found, and fails if an innocent rank was accused."""

import argparse
import random
import sys

from .programs import FAULTS
from .reports import SOURCES
from .trials import trial

parser = argparse.ArgumentParser(prog="python -m tests.nccl_model", description=__doc__)
parser.add_argument("programs", type=int, nargs="?", default=6300)
each = max(parser.parse_args().programs // (len(SOURCES) * (len(FAULTS) + 1)), 1)

wronged = 0
print(f"| Fault | {' | '.join(SOURCES)} |", "|---" * (len(SOURCES) + 1) + "|", sep="\n")
for fault in (*FAULTS, None):
    shares = []
    for source in SOURCES:
        trials = [trial(random.Random(f"{fault} {n}"), fault, source) for n in range(each)]
        shares.append(f"{sum(one.is_found for one in trials) / each:.0%}")
        wronged += sum(bool(one.wronged) for one in trials)
    print(f"| {fault or 'none'} | {' | '.join(shares)} |")
total = each * len(SOURCES) * (len(FAULTS) + 1)
print(f"An innocent rank was named above `possible` in {wronged} of {total} programs.")
sys.exit(bool(wronged))

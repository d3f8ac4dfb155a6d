"""A small model of CUDA streams and NCCL, which turns programs with planted faults into reports.

`python -m tests.nccl_model 6000` prints how the diagnosis fares on that many programs.
"""

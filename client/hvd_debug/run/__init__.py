"""`hvd-debug run`, which is two processes.

The relay (`relay`, `streams`) owns the job's output, signals and exit status, and uses little but
the standard library. The supervisor (everything else) is its child and gets a copy of the output;
nothing that happens to it can reach the job.
"""

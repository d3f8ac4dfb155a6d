"""`hvd-debug run`, which is three processes.

The wrapper starts the launcher, and passes on its output, signals and exit status. The supervisor
is the job's controller: it watches, reports and aborts, and its failure cannot reach the job. The
signal witness tells the wrapper which signals the launcher has already received.
"""

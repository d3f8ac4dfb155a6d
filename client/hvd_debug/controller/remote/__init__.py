"""Reads a job on other hosts, through the user's own ssh, srun or kubectl.

An *agent* runs on each host for as long as we stay connected, and reads that host's ranks. It
opens no port, and whoever may start it could read the ranks anyway.
"""

"""Finds the ranks that their peers keep waiting for. docs/stragglers.md gives the method.

Ranks that make the same collectives take the same time for a step. So a rank that waits less than
its peers works longer, and the difference is the time that it costs the job.
"""

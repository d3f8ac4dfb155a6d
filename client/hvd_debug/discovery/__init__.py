"""Finds the jobs on this host, and their ranks, from /proc alone."""

from .choice import select_job
from .jobs import Job, RankProcess
from .scan import ancestors, find_jobs

__all__ = ["Job", "RankProcess", "ancestors", "find_jobs", "select_job"]

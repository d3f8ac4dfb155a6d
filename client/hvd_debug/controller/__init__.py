"""Polls the ranks of a job, and watches them until the verdict is known."""

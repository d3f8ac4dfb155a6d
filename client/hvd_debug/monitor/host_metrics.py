"""The metrics of all jobs on a host: those of `run`, each labelled with its job's id."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric


class HostMetrics:
    def __init__(self) -> None:
        self._jobs: dict[str, Any] = {}  # the last STATE event of each

    def note(self, job_id: str, state: Any) -> None:
        self._jobs[job_id] = state

    def forget(self, job_id: str) -> None:
        self._jobs.pop(job_id, None)

    def is_unhealthy(self) -> bool:
        return any(state["is_unhealthy"] for state in list(self._jobs.values()))

    def collect(self) -> Iterator[Metric]:
        jobs = dict(self._jobs)
        yield GaugeMetricFamily("hvd_debug_jobs", "Jobs that this monitor judges.", len(jobs))
        merged: dict[str, Metric] = {}
        for job_id, state in jobs.items():
            for name, description, kind, samples in state["metrics"]:
                metric = merged.setdefault(name, Metric(name, description, kind))
                for sample_name, labels, value, *_ in samples:
                    metric.add_sample(sample_name, {**labels, "id": job_id}, value)
        yield from merged.values()

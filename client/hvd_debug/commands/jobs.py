from __future__ import annotations

import json

import click

from ..discovery import find_jobs
from ..discovery.listing import job_lines, job_record
from ..reports.plain import printable


@click.command("jobs")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def command(as_json: bool) -> None:
    """List the jobs on this host. With sudo, those of every user."""
    jobs = find_jobs()
    if as_json:
        click.echo(json.dumps([job_record(job) for job in jobs]))
    elif jobs:
        click.echo("\n".join(map(printable, job_lines(jobs))))
    else:
        click.echo("No job is running on this host.", err=True)

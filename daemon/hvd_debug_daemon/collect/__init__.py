"""Runs the probes on one rank again and again, and builds its report from their histories."""

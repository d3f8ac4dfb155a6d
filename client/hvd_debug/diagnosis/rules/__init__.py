"""Turns the wait-for graph into findings."""

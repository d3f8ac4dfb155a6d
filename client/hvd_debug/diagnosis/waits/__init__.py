"""Turns each source of evidence into `Wait`s, the edges of the wait-for graph."""

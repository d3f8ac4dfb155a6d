"""One module for each source of evidence. Probes only read, and know nothing of verdicts."""

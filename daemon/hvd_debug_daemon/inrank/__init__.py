"""Code that runs in the job's own Python: standard library only, Python 3.7+, relative imports."""

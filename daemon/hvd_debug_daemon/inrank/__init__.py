"""Code that runs in the job's own Python: standard library only, Python 3.7+, relative imports."""

from . import isolation
from .isolation import HIDDEN_FILE as HIDDEN_FILE

if __name__.startswith("_"):  # the private name under which a job loads this package
    isolation.install()

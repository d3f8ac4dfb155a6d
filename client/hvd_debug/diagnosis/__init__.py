"""Pure functions from evidence to a verdict. Nothing here does I/O."""

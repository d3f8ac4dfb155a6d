"""One module for each output format. Reports decide nothing."""

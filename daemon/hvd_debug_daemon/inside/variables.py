"""The environment variables through which our parts find each other. None holds a secret."""

# The user's: where the private folders go.
RUNTIME_DIR = "HVD_DEBUG_RUNTIME_DIR"
# The Python and the PYTHONPATH with which a sidecar starts, whatever the job's own are.
PYTHON = "HVD_DEBUG_PYTHON"
PYTHONPATH = "HVD_DEBUG_PYTHONPATH"
# Set by `run`: the job's id, the controller's folder, and --stall-after if it was given.
JOB = "HVD_DEBUG_JOB"
CONTROLLER = "HVD_DEBUG_CONTROLLER"
STALL_AFTER = "HVD_DEBUG_STALL_AFTER"
# Set by a rank's first Python for its descendants, which may be cut off from it by daemonising.
RANK_FOLDER = "HVD_DEBUG_RANK_FOLDER"

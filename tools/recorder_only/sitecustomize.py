"""With this folder on PYTHONPATH, a Python records into $RECORDER_FOLDER, and has no sidecar.

For the recorder's own tests and benchmark, which look at the recorder and nothing else.
"""

import os
import sys

_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_package = sys.modules["_hvd_debug"] = type(sys)("_hvd_debug")
_package.__path__ = [os.path.join(_root, "daemon", "hvd_debug_daemon")]
__import__("_hvd_debug.inrank.recorder", fromlist=["install"]).install(
    lambda *_numbers: os.environ.get("RECORDER_FOLDER")
)

"""A rank with no framework, quick to start: it runs each argument as code, then awaits release."""

import os
import sys
import time
from pathlib import Path

for code in sys.argv[1:]:
    exec(code)
Path(f"pid{os.environ['PMI_RANK']}").write_text(str(os.getpid()))
Path("armed").touch()
while not os.path.exists("release"):
    time.sleep(0.02)

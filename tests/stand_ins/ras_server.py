"""A stand-in for the RAS service inside a rank, after NCCL's src/ras/client_support.cc.

Usage: ras_server.py FOLDER. It listens at NCCL_RAS_ADDR, answers the nth STATUS with the file
`answerN` (or the last that exists), and notes each command in `commands`. With the file `old`, it
is NCCL before 2.28.7.
"""

import os
import socket
import sys
from pathlib import Path

folder = Path(sys.argv[1])
server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1])))
print("listening", flush=True)
while True:
    link, _ = server.accept()
    with link, link.makefile("r") as lines:
        for line in lines:
            command = line.strip().lower()
            with open(folder / "commands", "a") as log:
                print(command, file=log)
            if command == "status":
                asked = (folder / "commands").read_text().count("status")
                link.sendall(sorted(folder.glob("answer*"))[:asked][-1].read_bytes())
                break
            is_known = command.startswith("timeout ") or (
                command == "set format json" and not (folder / "old").exists()
            )
            link.sendall(b"OK\n" if is_known else f"ERROR: Unknown command {line}".encode())

"""A Horovod job whose own connections to the other host go dead. Only for tests/cluster.py."""

import socket
import subprocess
import time

import horovod.torch as hvd
import psutil
import torch
from start_line import start_together

assert socket.gethostname() in ("node1", "node2"), "this changes the host's firewall"
start_together()
hvd.init()
for step in range(10**9):
    hvd.allreduce(torch.ones(3), name="grad")
    if step == 5 and hvd.rank() == 0:
        rules = [
            "add table inet dead",
            "add chain inet dead in { type filter hook input priority 0; }",
        ]
        for one in psutil.Process().net_connections("tcp"):
            if one.raddr:
                ports = f"tcp sport {one.raddr.port} tcp dport {one.laddr.port}"
                rules.append(f'add rule inet dead in iifname "eth0" {ports} drop')
        subprocess.run(["nft", "--file", "-"], input="\n".join(rules), text=True, check=True)
        # Horovod's thread must first use up what came before the cut. Otherwise the next tensor
        # can still be agreed on, and hangs after it has left the queue, which holds its name.
        time.sleep(2)
        open("armed", "w").close()

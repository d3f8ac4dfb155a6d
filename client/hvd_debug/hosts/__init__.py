"""How a controller reaches the ranks: through a `HostLink`, with a `Speaker` at its other end.

`link`, `collector`, `registry` and `gather` do not know how a link was opened. `server` and `dial`
open one over a socket or TLS, `leader` between two `run`s, and `agent_link` over a remote shell.
"""

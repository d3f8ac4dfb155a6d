"""Waits in operations that return before they complete: NCCL's, and Gloo's asynchronous work."""

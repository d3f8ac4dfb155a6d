"""gRPC channels to a private folder's socket."""

from __future__ import annotations

import os

import grpc

from .inside import folders

MAX_REPLY_BYTES = 256 << 20
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


def to_folder(folder: str) -> grpc.Channel:
    return grpc.insecure_channel(f"unix:{os.path.join(folder, folders.SOCKET)}", OPTIONS)

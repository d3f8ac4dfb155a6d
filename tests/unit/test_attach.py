"""A rank that cannot be given a sidecar."""

import os

import pytest

from hvd_debug_daemon.inrank import attach, headroom
from hvd_debug_daemon.inrank.variables import PYTHON, RUNTIME_DIR


@pytest.mark.parametrize("variables", [{}, {PYTHON: "/no/such/python"}])
def test_no_folder_is_left_if_the_sidecars_python_is_missing(tmp_path, monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {**variables, RUNTIME_DIR: str(tmp_path)})
    monkeypatch.setattr(headroom, "shortage", lambda: "")
    with pytest.raises(OSError, match="cannot start"):
        attach.claim(0, 2)
    assert not list(tmp_path.iterdir())

"""Where the ranks of a real job parted."""

import pytest

from tests.harness import TORCH_ENV, causes, culprit_lines, on_path, torchrun

SCRIPT = "fsdp_skips_backward.py"


@pytest.mark.slow
def test_a_skipped_fsdp2_backward_shows_each_sides_operations(start):
    verdict = start(torchrun(3, SCRIPT), env=on_path(TORCH_ENV)).hang()
    assert causes(verdict) == [("diverged", [1])], verdict
    (forward,) = culprit_lines(SCRIPT)
    skipped, usual = (side["history"] for side in verdict["findings"][0]["sides"])
    assert skipped[0] == usual[0] and skipped[0]["shared"], verdict
    assert [one["number"] for one in skipped] == [one["number"] for one in usual]
    assert skipped[1]["location"]["line"] == forward
    assert {one["location"]["line"] for one in usual[1:]} == {forward + 4}

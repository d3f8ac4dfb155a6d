import random

import pytest

from hvd_debug.ranks import MAX_RANKS, RankSet, named, ranges


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_set_behaves_as_a_set(seed):
    rng = random.Random(seed)
    a, b = (set(rng.sample(range(200), rng.randrange(150))) for _ in range(2))
    x, y = RankSet(a), RankSet(b)
    assert [list(x | y), list(x & y), list(x - y)] == [sorted(a | b), sorted(a & b), sorted(a - b)]
    assert (len(x), bool(x), x <= y, x == y) == (len(a), bool(a), a <= b, a == b)
    assert [rank for rank in range(200) if rank in x] == sorted(a)


def test_ranks_are_written_as_ranges():
    assert ranges([3, 0, 1]) == "0-1,3"
    assert ranges(range(0, 100, 2), most=2) == "0,2,… (50 ranks)"
    assert (named([2]), named([2, 3])) == ("rank 2", "ranks 2-3")


@pytest.mark.parametrize("rank", [-1, MAX_RANKS, 10**12])
def test_an_impossible_rank_is_refused(rank):
    with pytest.raises(ValueError, match="a rank must be"):
        RankSet([rank])

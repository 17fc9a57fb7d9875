"""How hard to fuzz. By default a few fixed examples; HOLON_TEST_EXAMPLES=N tries N new ones."""

import contextlib
import os
import time

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

DEEP = int(os.environ.get("HOLON_TEST_EXAMPLES", 0))

fuzz = settings(
    max_examples=DEEP or 40,
    derandomize=not DEEP,
    database=None,
    deadline=None,
    phases=set(Phase) - {Phase.explain},
    suppress_health_check=list(HealthCheck),
)


def made_of(*pieces, most=12):
    """Text from a grammar's own words, which gets further into a parser than any text does."""
    piece = st.one_of(*[st.sampled_from(pieces)] * 5, st.text(max_size=3))
    return st.lists(piece, max_size=most).map("".join)


@contextlib.contextmanager
def promptly():
    """In processor time, which a busy machine does not stretch."""
    start = time.thread_time()
    yield
    assert time.thread_time() - start < 4

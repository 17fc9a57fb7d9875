"""Times memory search on a long journal. It runs only when named:

pytest -s tests/memory/measure.py
"""

import itertools
import random
import statistics
import time

import pytest

WORDS = [f"word{n}x" for n in range(20_000)]
ZIPF = list(itertools.accumulate(1 / (n + 1) for n in range(len(WORDS))))
HAN = [chr(0x4E00 + n) for n in range(2000)]
QUERIES = {
    "a rare word": "word15000x",
    "three words": "word50x word700x word9000x",
    "a word in nearly every entry": "word0x",
    "two Chinese characters": HAN[3] + HAN[10],
    "no match": "absent",
}


def entry(rng):
    words = " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=50))
    return words + " " + "".join(rng.choices(HAN, cum_weights=ZIPF[: len(HAN)], k=20))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("entries", [10_000, 100_000])
async def test_search_time(dev, entries):
    rng = random.Random(1)
    for _ in range(entries // 2):
        await dev.hears(entry(rng), entry(rng))
    began, longest = time.perf_counter(), 0
    while True:
        asked = time.perf_counter()
        behind = (await dev.memory.search("word1x", dev.id)).behind
        longest = max(longest, time.perf_counter() - asked)
        if not behind:
            break
    print(f"\n{entries} entries: built in {time.perf_counter() - began:.1f} s", end=", ")
    print(f"longest answer {longest:.1f} s, {dev.index.stat().st_size / 1e6:.0f} MB")
    assert longest < 30
    for name, query in QUERIES.items():
        times = []
        for _ in range(9):
            asked = time.perf_counter()
            assert bool(await dev.hits(query)) == (name != "no match")
            times.append(time.perf_counter() - asked)
        print(f"  {name}: {statistics.median(times) * 1000:.0f} ms")

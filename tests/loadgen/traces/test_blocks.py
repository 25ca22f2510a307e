"""The unbounded caches agree with a plain set of blocks."""

import random
from itertools import count

import numpy as np
import pytest

from loadgen.traces.blocks import SessionCache, UnboundedCache


@pytest.mark.parametrize("seed", range(50))
def test_a_prompt_hits_exactly_the_blocks_that_came_before(seed):
    rng = random.Random(seed)
    new_ids = count(1)
    prompts = [[]]
    seen = set()
    cache = UnboundedCache()
    session_cache = SessionCache()
    for _ in range(100):
        earlier = rng.choice(prompts)
        prompt = earlier[: rng.randint(0, len(earlier) + 3)]
        prompt += [next(new_ids) for _ in range(rng.choice([0, 1, 4]) if prompt else 1)]
        prompts.append(prompt)

        hits = len(seen.intersection(prompt))
        seen.update(prompt)
        ids = np.array(prompt, np.uint64)
        assert cache.add(ids) == hits
        assert session_cache.add(rng.choice("abc"), ids) == hits

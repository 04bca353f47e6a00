"""Draw shapes as users bring them. This is independent of the recipes' own `[[shapes]]`."""

import math
import random


def spread(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    """A multiple of `step`, log-uniform between the bounds."""
    return max(1, round(math.exp(rng.uniform(math.log(low), math.log(high))) / step)) * step


def layer(rng: random.Random) -> tuple[int, ...]:
    """m, n, k: any number of tokens through a model's linear layer."""
    while True:
        n, k = spread(rng, 768, 32_768, 128), spread(rng, 768, 32_768, 128)
        if n * k <= 2**28:
            return spread(rng, 1, 16_384), n, k


def decode(rng: random.Random) -> tuple[int, ...]:
    """m, n, k: a layer with at most 64 tokens."""
    while (shape := layer(rng))[0] > 64:
        pass
    return shape


def matrix(rng: random.Random) -> tuple[int, ...]:
    """m, n, k: any product. One in six has a long k, and one in four has odd sizes."""
    step = 1 if rng.random() < 1 / 4 else 8
    if rng.random() < 1 / 6:
        return (
            spread(rng, 64, 1024, step),
            spread(rng, 64, 1024, step),
            spread(rng, 8192, 65_536, step),
        )
    return tuple(spread(rng, 96, 8192, step) for _ in range(3))


def rows(rng: random.Random) -> tuple[int, ...]:
    """rows, cols: for reductions, row kernels and transposes. Half have odd lengths."""
    elements = spread(rng, 2**14, 2**27)
    cols = spread(rng, 2, min(elements, 2**20), rng.choice((1, 8)))
    return max(1, elements // cols), cols


def attention(rng: random.Random) -> tuple[int, ...]:
    """batch, query heads, key heads, length, head size, and whether the mask is causal."""
    length, key_heads = spread(rng, 256, 16_384), rng.choice((2, 4, 8))
    batch = max(1, spread(rng, 4096, 32_768) // length)
    heads = key_heads * rng.choice((1, 4, 8))
    return batch, heads, key_heads, length, rng.choice((64, 128)), rng.randrange(2)


FAMILIES = {each.__name__: each for each in (layer, decode, matrix, rows, attention)}


def draw(family: str, seed: object, count: int) -> list[tuple[int, ...]]:
    rng = random.Random(f"{family} {seed}")
    return [FAMILIES[family](rng) for _ in range(count)]

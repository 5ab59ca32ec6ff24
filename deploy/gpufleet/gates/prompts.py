"""The fixed prompts of the answers gate. They are plain text, so that base and chat models both take them."""

from typing import NamedTuple


class Probe(NamedTuple):
    prompt: str
    max_tokens: int


# Each has an obvious first word, and then leaves the model some freedom.
SHORT = tuple(
    Probe(prompt, 32)
    for prompt in (
        "A year has twelve months. After January and February comes March, and after March comes",
        'def mean(values):\n    """Return the average of a list of numbers."""\n    total = sum(',
        "Ice is water that has frozen. When the sun warms it, the ice slowly begins to",
        "The baker had 12 loaves and sold 5 of them. To find how many loaves are left, we subtract 5 from",
        "Paris est la capitale de la France. Berlin est la capitale de",
        '[{"id": 1, "name": "bolt", "price": 4}, {"id": 2, "name": "nut", "price": 3}, {"id":',
    )
)
LONG_OUTPUT = Probe(
    "A guide to keeping a small vegetable garden, month by month.\n\nJanuary. The ground is cold, so", 256
)

# Whatever a model knows, it can predict a passage that it has just read.
PASSAGE = (
    "Seven grey herons waited beside an orange barge while Mirela counted copper lanterns, "
    "folded two velvet maps, hummed softly, then carried warm bread across that narrow stone bridge. "
)

RECALL_TOKENS = 8
RECALL_REPEATS = 20  # enough to meet a fault that hits one reply in five, 99 times in 100
_PLACES = ("mill", "harbour", "orchard", "school", "quarry", "market", "station")
_THINGS = ("quiet", "crowded", "repainted", "flooded", "closed", "inspected", "swept", "sold", "busy")
_FACT = "Remember this: the password of the north gate is"


def diary(lines: int) -> list[str]:
    return [
        f"On day {n} the {_PLACES[n % len(_PLACES)]} was {_THINGS[n * n % len(_THINGS)]}.\n"
        for n in range(1, lines + 1)
    ]


def recall(lines: int) -> Probe:
    """Its answer stands near its start."""
    text = diary(lines)
    text.insert(lines // 10, f"{_FACT} purple walrus 7314 umbrella.\n")
    return Probe("".join(text) + _FACT, RECALL_TOKENS)

"""The demo's document: a made-up lighthouse, and as many days of its log as are needed."""

from collections.abc import Callable
from itertools import count

QUESTION = "Question: Who built the Skerry Point lighthouse, and when?"

_HISTORY = """\
The Skerry Point lighthouse was built in 1874 by the Northern Harbour Board. The board built it because eleven \
ships had been wrecked on the Grey Teeth, a reef that lies hidden just under the water at high tide. The tower is made \
of granite and is 42 metres tall. Its lamp can be seen from 20 miles away. Since it was first lit, no ship has been \
lost on the reef.

The keeper's log for one winter follows.
"""
_WEATHER = ("Fog until noon", "A gale from the west", "Calm and clear", "Rain all morning", "Snow showers")
_CHORES = (
    "polished the lens",
    "painted the gallery rail",
    "carried oil up the stairs",
    "wound the clockwork",
    "mended the boat",
    "cleaned the salt from the windows",
    "counted the stores",
)
_SIGHTS = ("Two fishing boats passed", "Seals lay on the rocks", "The mail boat called", "Geese flew south")


def write_document(tokens: int, measure: Callable[[str], int]) -> str:
    """Adds days to the log until the document has at least `tokens` tokens, as counted by `measure`."""
    text = _HISTORY
    days = count(1)
    while measure(text) < tokens:
        day = next(days)
        weather, chore, sight = (choices[day % len(choices)] for choices in (_WEATHER, _CHORES, _SIGHTS))
        text += f"\nDay {day}. {weather}. We {chore}. {sight}."
    return text

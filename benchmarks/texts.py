"""Prompts for the speculation benchmark."""

from typing import NamedTuple


class Rewrite(NamedTuple):
    """A small model makes an edit only if its answer is begun for it."""

    text: str
    instruction: str
    opening: str
    old: str  # the word that the edit replaces
    new: str

    def messages(self):
        question = {"role": "user", "content": f"{self.instruction}\n\n{self.text}"}
        return [question, {"role": "assistant", "content": self.opening}]


_LETTER = """\
Dear Mr. Hale,

Thank you for your letter about the garden behind the library. The committee met on Tuesday and agreed to repair the \
east wall before the winter. We will also replace the two benches by the pond, which have been unsafe since the \
spring, and plant a row of apple trees along the path to the school.

The work will begin in October and should take about three weeks. During that time the side gate will be locked, so \
visitors will have to use the main entrance on Mill Street. The reading room will stay open as usual, although there \
may be some noise in the mornings.

We are still looking for volunteers to help with the planting. If you know anyone who could spare a Saturday, \
please ask them to leave their name at the front desk. Tools and lunch will be provided.

Yours sincerely,
Anna Brook"""

_CODE = '''\
```python
def summarize(orders):
    """Return the number of paid entries, their total price and the largest one."""
    count = 0
    total = 0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        price = sum(item["price"] * item["quantity"] for item in order["items"])
        if order["country"] != "home":
            price += order["shipping"]
        if largest is None or price > largest:
            largest = price
        count += 1
        total += price
    skipped = len(orders) - count
    return {"count": count, "total": total, "largest": largest, "skipped": skipped}
```'''

_TABLE = """\
```json
[
  {"name": "oak chair", "price": 85, "stock": 14, "room": "kitchen"},
  {"name": "pine shelf", "price": 40, "stock": 31, "room": "study"},
  {"name": "glass lamp", "price": 62, "stock": 7, "room": "bedroom"},
  {"name": "wool rug", "price": 120, "stock": 3, "room": "hall"},
  {"name": "steel desk", "price": 210, "stock": 9, "room": "study"},
  {"name": "linen curtain", "price": 35, "stock": 22, "room": "bedroom"}
]
```"""

REWRITES = {
    "letter": Rewrite(
        _LETTER, "Rewrite this letter for Mrs. Stone. Keep all else the same.", "Dear Mrs. Stone,", "Hale", "Stone"
    ),
    "code": Rewrite(
        _CODE,
        "Rename the argument to `sales`. Give only the code.",
        "```python\ndef summarize(sales):",
        "orders",
        "sales",
    ),
    "table": Rewrite(
        _TABLE,
        "Rename the key `price` to `cost`. Give only the JSON.",
        '```json\n[\n  {"name": "oak chair", "cost":',
        "price",
        "cost",
    ),
}
FREE = (
    "Write a short story about a girl who finds a map in an old piano.",
    "Explain why the sky is blue, and why sunsets are red.",
    "What should I think about before I adopt a dog?",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Describe a market in a mountain town on a winter morning.",
    "Compare travelling by train with travelling by plane.",
)

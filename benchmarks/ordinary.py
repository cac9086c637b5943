"""Ordinary chat, code and tool-call requests. They were written before any measurement: don't tune them to a result."""

CHAT = (
    "I have chicken thighs, rice, half a cabbage and some eggs. What can I make for dinner in under 40 minutes?",
    "What's the difference between a Roth IRA and a traditional IRA? Which makes more sense if I'm 27?",
    "Write an email to my landlord saying the heating has been broken for a week and I need it fixed. Polite but firm.",
    "Plan a 3 day trip to Lisbon for two people. We like food and walking, not so much museums.",
    "explain how vaccines work like i'm 12",
    "My coworker keeps taking credit for my ideas in meetings. How do I bring it up without making things awkward?",
    "Write a bedtime story about a hedgehog who is afraid of the dark.",
    "Why did the Western Roman Empire fall? Give me the main causes.",
    "A jacket costs $80 after a 20% discount. What was the original price? Show the steps, I need to explain it to my "
    "son.",
    "I'm opening a small bakery that also sells coffee and used books. Give me some name ideas and a slogan for each.",
)
CODE = (
    "Write a Python script that goes through a folder and its subfolders and prints the 10 largest files.",
    "How do I debounce a search input in React? Show an example with hooks.",
    "I have tables customers(id, name) and orders(id, customer_id, total, created_at). Write a SQL query for the top 5 "
    "customers by spending last month, and explain it.",
    "Why does this give IndexError: list index out of range?\n\n```python\nfor i in range(len(items)):\n"
    "    if items[i] < 0:\n        items.pop(i)\n```",
    "I committed to main by accident and haven't pushed yet. How do I move the commit to a new branch?",
    "Write a bash script that backs up a directory to a tar.gz with the date in its name and deletes backups older "
    "than 14 days.",
    "what is the difference between a process and a thread, and when should I use each",
    "Implement an LRU cache in Java with get and put in O(1).",
    "In pandas, how do I read a CSV of daily sales, total them by month and plot the result?",
    "Write a Dockerfile for a Node.js Express app that listens on port 3000, and tell me how to run it.",
)
# Chat and code alternate, so that the first few are a fair sample too.
PROMPTS = tuple(prompt for pair in zip(CHAT, CODE, strict=True) for prompt in pair)

_TEXT, _INTEGER, _NUMBER, _BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def _one_of(*values):
    return {"type": "string", "enum": list(values)}


def _list_of(item):
    return {"type": "array", "items": item}


def _object(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_TOOLS = {
    "get_weather": (
        "Get the weather forecast for a place.",
        _object(location=_TEXT, days=_INTEGER, unit=_one_of("celsius", "fahrenheit")),
    ),
    "web_search": ("Search the web.", _object(query=_TEXT, max_results=_INTEGER, optional=["max_results"])),
    "convert_currency": (
        "Convert an amount of money between currencies, given as ISO codes.",
        _object(amount=_NUMBER, from_currency=_TEXT, to_currency=_TEXT),
    ),
    "create_event": (
        "Add an event to the user's calendar.",
        _object(title=_TEXT, start_time=_TEXT, duration_minutes=_INTEGER, attendees=_list_of(_TEXT)),
    ),
    "send_email": ("Send an email.", _object(to=_TEXT, subject=_TEXT, body=_TEXT)),
    "search_flights": (
        "Find flights between two cities.",
        _object(origin=_TEXT, destination=_TEXT, date=_TEXT, passengers=_INTEGER, cabin=_one_of("economy", "business")),
    ),
    "create_ticket": (
        "File a ticket in the bug tracker.",
        _object(title=_TEXT, description=_TEXT, priority=_one_of("low", "medium", "high"), labels=_list_of(_TEXT)),
    ),
    "run_sql": (
        "Run a read-only SQL query. The table is users(id, email, country, created_at).",
        _object(query=_TEXT),
    ),
    "search_code": (
        "Search the repository's files for a pattern.",
        _object(pattern=_TEXT, directory=_TEXT, case_sensitive=_BOOLEAN, optional=["case_sensitive"]),
    ),
    "add_to_cart": (
        "Add groceries to the shopping cart.",
        _object(items=_list_of(_object(product=_TEXT, quantity=_INTEGER))),
    ),
}
# Each question, and the tools that are offered with it.
_QUESTIONS = {
    "Will I need an umbrella in Manchester over the next three days?": "web_search get_weather create_event",
    "Set up a half hour budget review with Priya and Tom on March 4th at 2pm.": "create_event send_email web_search",
    "Email dana@example.com that I'm sick today and ask to move our meeting.": "create_event web_search send_email",
    "How much is 250 euros in Japanese yen?": "convert_currency get_weather search_flights",
    "Checkout freezes on Safari when you apply a coupon. Please log it, it's urgent.": "run_sql create_ticket",
    "Find me flights from Chicago to Denver on June 12 for me and my wife.": "get_weather search_flights web_search",
    "How many people signed up from each country this year?": "search_code create_ticket run_sql",
    "I need two cartons of milk, a dozen eggs and some bananas.": "add_to_cart web_search",
    "Where in src do we still call the old parse_config function?": "create_ticket search_code run_sql",
    "What are people saying about the battery life of the new Kindle?": "add_to_cart convert_currency web_search",
}


def _tool(name):
    description, parameters = _TOOLS[name]
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


# With `required`, a grammar holds the answer to one of the tools' schemas.
TOOL_REQUESTS = tuple(
    {
        "messages": [{"role": "user", "content": question}],
        "tools": [_tool(name) for name in names.split()],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    for question, names in _QUESTIONS.items()
)

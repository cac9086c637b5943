"""Restates the formats and regexes of Zod and pydantic as regexes that llguidance has: those with no look-around."""

import re

# llguidance's own formats allow the year 0, February 29 of every year, and second 60 of every minute.
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_UUID = "^h{8}-h{4}-h{4}-h{4}-h{12}$".replace("h", "[0-9a-fA-F]")
_UUID_OF_VERSION = "^h{8}-h{4}-Vh{3}-[89abAB]h{3}-h{12}$".replace("h", "[0-9a-fA-F]")
_BASE64 = "^(c{4})*(c{2}==|c{3}=)?$"

DATE_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
# The formats that llguidance lacks, and that a regex can state.
FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID_OF_VERSION.replace("V", str(version)) for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64.replace("c", "[A-Za-z0-9+/]")),
    "base64url": _BASE64.replace("c", "[A-Za-z0-9_-]"),
}
# A property's name can be held only to a regex, and not to one of llguidance's formats.
NAME_FORMAT_PATTERNS = FORMAT_PATTERNS | DATE_PATTERNS | {"uuid": _UUID}
LLGUIDANCE_FORMATS = {*DATE_PATTERNS, "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid", "unknown"}
# These say what a value is for or how it is stored, and rule out no string.
FREE_FORMATS = {"binary", "password", "path", "file-path", "directory-path", "int32", "int64", "float", "double"}
# JSON Schema defines these, so they mean more than a `pattern` beside them says.
OTHER_STANDARD_FORMATS = {
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}

# What Zod writes beside the format "duration". Every duration of that format matches it.
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"

# For each negative look-ahead that starts Zod's e-mail address or pydantic's Decimal, the strings that pass it.
_COMPLEMENTS = {r"\.": r"^([^.]|$)", r".*\.\.": r"^\.?([^.]+\.)*[^.]*$", "^[-+.]*$": "[^-+.]"}
# What follows the first look-ahead of pydantic's Decimal with max_digits: a whole number, or one with a point.
_DECIMAL_DIGITS = re.compile(
    r"\[\+-\]\?0\*\(\?:(?P<whole>\\d\{0,\d+\})\|\(\?=(?P<length>\[\\d\.\]\{1,\d+\}0\*)\$\)(?P<pointed>[^()|]+)\$\)"
)
# An escape, a class of characters, the opening of a look-around, or any other single character.
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = {"(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"}


def without_look_around(pattern: str) -> list[str] | None:
    """Regexes with no look-around that a string must all match, in place of `pattern`. None if we know of none."""
    pieces = _PIECE.findall(pattern)
    if _LOOK_AROUND.isdisjoint(pieces):
        return [pattern]
    if pieces[0] != "^" or (groups := _top_level_groups(pieces)) is None:
        return None
    patterns, start = [], 1
    # A look-ahead at the very start is just one more regex for the whole string.
    while start in groups and pieces[start] in ("(?=", "(?!"):
        inner = "".join(pieces[start + 1 : groups[start]])
        if pieces[start] == "(?!" and inner not in _COMPLEMENTS:
            return None
        patterns.append(_COMPLEMENTS[inner] if pieces[start] == "(?!" else f"^(?:{inner})")
        start = groups[start] + 1
    rest = "".join(pieces[start:])
    if rest.startswith(("?", "*", "+", "{")):  # a quantifier can make the last look-ahead optional
        return None
    if digits := _DECIMAL_DIGITS.fullmatch(rest):
        # pydantic leaves the whole number's end open, so that "1x" matches. Its own validator refuses that.
        patterns += [f"^[+-]?0*({digits['whole']}|{digits['pointed']})$", rf"^[+-]?0*(\d*|{digits['length']})$"]
    else:
        patterns.append(f"^{rest}")
    return patterns if all(_LOOK_AROUND.isdisjoint(_PIECE.findall(one)) for one in patterns) else None


def _top_level_groups(pieces: list[str]) -> dict[int, int] | None:
    """Where each outermost group ends, by where it starts. None if a `|` lies outside them all."""
    groups, depth, start = {}, 0, 0
    for index, piece in enumerate(pieces):
        if piece.startswith("("):
            start, depth = start if depth else index, depth + 1
        elif piece == ")":
            depth -= 1
            if not depth:
                groups[start] = index
        elif piece == "|" and not depth:
            return None
    return groups


def literal(text: str) -> str:
    """A regex for exactly this text."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)

import pytest

from tests.promises import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_no_promise_is_broken(current):
    assert sorted(surface.recorded() - current) == [], "users rely on these: keep them, beside whatever is new"


def test_every_addition_is_recorded(current):
    advice = "make these private, or promise them for ever: python -m tests.promises.surface"
    assert sorted(current - surface.recorded()) == [], advice


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4, **more: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, e: None, False),
    ],
    ids=["more options", "removed", "moved", "another default", "renamed", "newly required"],
)
def test_only_a_compatible_change_keeps_every_line(changed, is_compatible):
    promised = set(surface._signature("f", lambda a, b=1, *, c=2: None))
    assert (promised <= set(surface._signature("f", changed))) == is_compatible

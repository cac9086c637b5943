"""The helpers that start real servers: a server that is not installed must not pass unnoticed under CI."""

import pytest

from tests import lmcache_server, redis_server
from tests.redis_server import RedisServer


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_lmcache_server_skips_except_under_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setattr(lmcache_server, "VENV", tmp_path)
    monkeypatch.setenv("CI", ci)
    outcomes = (pytest.skip.Exception, pytest.fail.Exception)
    with pytest.raises(outcomes, match="install-lmcache") as caught, lmcache_server.real_tcp_server():
        pass
    assert caught.type is outcome


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_redis_server_skips_except_under_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setattr(redis_server, "HOME", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="install-redis") as caught:
        RedisServer()
    assert caught.type is outcome

from concurrent.futures import ThreadPoolExecutor

import pytest

from pitstop.errors import InputError
from pitstop.launch.auth import user_token


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("PITSTOP_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "pitstop/token"


def test_servers_that_start_together_share_one_private_token(path):
    with pytest.raises(InputError, match="set PITSTOP_TOKEN"):
        user_token(create=False)
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(user_token, [True] * 8)) == {user_token(create=False)}
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]


def test_the_environment_comes_first_and_is_not_written_down(path, monkeypatch):
    monkeypatch.setenv("PITSTOP_TOKEN", "chosen")
    assert user_token(create=True) == "chosen" and not path.exists()


def test_a_file_that_is_empty_or_open_to_others_is_refused(path):
    user_token(create=True)
    path.write_text("\n")
    with pytest.raises(InputError, match="must hold a token"):
        user_token(create=True)
    path.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        user_token(create=True)

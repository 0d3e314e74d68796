import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench.store import Store


def test_a_failed_write_leaves_no_entry(tmp_path):
    def fail(folder):
        (folder / "value.json").write_text("1")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path).folder("numbers", "key", fail)
    assert Store(tmp_path).json("numbers", "key", lambda: 2) == 2


def test_concurrent_users_compute_once(tmp_path):
    calls = []

    def compute():
        calls.append(time.sleep(0.1))
        return len(calls)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Store(tmp_path).json("numbers", "key", compute), range(4)))
    assert results == [1, 1, 1, 1]

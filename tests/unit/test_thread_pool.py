"""The pool of threads for sync skills and steps."""

import threading
from unittest.mock import patch

import pytest

from depute.thread_pool import DaemonThreadPool


def test_a_thread_that_cannot_start_fails_only_its_own_call():
    pool = DaemonThreadPool(1, "test")
    with (
        patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")),
        pytest.raises(RuntimeError, match="can't start new thread"),
    ):
        pool.submit("ada", int).result(10)
    assert pool.submit("ada", lambda: 7).result(10) == 7
    pool.shutdown()

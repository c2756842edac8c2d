"""Settings, and the state that daskgen shares with the rest of its process."""

import ctypes
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import dask
import pytest
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

from daskgen import config
from daskgen.engine import tasks
from daskgen.engine.blas import limit_blas_threads, use_all_blas_threads
from daskgen.engine.resources import use_scheduler
from daskgen.log import logger, suppress_info_logs


def test_settings_page_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    keys = [value.key for value in vars(config).values() if isinstance(value, config.Setting)]
    assert sorted(re.findall(r"^\| `(daskgen\.[\w-]+)`", page, re.MULTILINE)) == sorted(keys)


def test_suppress_info_logs_affects_only_current_thread(caplog):
    with suppress_info_logs(), ThreadPoolExecutor(1) as pool:
        with suppress_info_logs():
            logger.info("nested")
        logger.info("suppressed")
        logger.warning("warning")
        pool.submit(logger.info, "other thread").result()
    logger.info("restored")
    assert caplog.messages == ["warning", "other thread", "restored"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt needs glibc")
@pytest.mark.parametrize(
    ("is_command", "setting", "expected"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_mallopt_is_called_in_commands_or_on_request(is_command, setting, expected, monkeypatch):
    libc = Mock()
    monkeypatch.setattr(tasks, "ctypes", Mock(ctypes, CDLL=lambda _: libc))
    monkeypatch.setattr(tasks, "_tune_malloc", tasks._tune_malloc.__wrapped__)
    with (
        dask.config.set({"daskgen.tune-malloc": setting}),
        use_scheduler("threads", 1, None) if is_command else nullcontext(),
    ):
        assert tasks.compute_tasks([tasks.broadcast_value(1)]) == [1]
    assert libc.mallopt.called == expected


def test_mallopt_is_called_on_worker_process():
    def count_tunings():
        from daskgen.engine.tasks import _tune_malloc

        return _tune_malloc.cache_info().misses

    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", **addresses):
        assert tasks.compute_tasks([tasks.create_task(count_tunings)]) == [1]


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_progress_bar_counts_every_task(scheduler, capsys):
    total = tasks.sum_pairwise([tasks.broadcast_value(value) for value in range(4)])
    with dask.config.set({"daskgen.progress": True, "scheduler": scheduler}):
        assert tasks.compute_tasks([total], "Summing") == [6]
    assert re.search(r"Summing: 100%.* 7/7", capsys.readouterr().err)


def test_blas_limits_nest_and_restore():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    import scipy.linalg  # noqa: F401

    with threadpool_limits(2), dask.config.set(num_workers=3):
        with limit_blas_threads():
            with use_all_blas_threads(10_000):
                assert get_thread_counts() == {3}
            with use_all_blas_threads(10):
                assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}

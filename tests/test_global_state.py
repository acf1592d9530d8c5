"""Threads, forks and interruptions leave thread counts and flags as they were."""

import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import linreg
from linreg.backends import NUMPY, Rows

X = np.random.default_rng(0).standard_normal((60_000, 8))
Y = X @ np.arange(1, 9)


def global_state():
    linreg.ols(X, Y, solver="qr")  # loads every BLAS that a fit uses
    return (
        [library["num_threads"] for library in threadpool_info()],
        np.geterr(),
        list(warnings.filters),
        jax.config.jax_enable_x64,
        jax.config.jax_default_matmul_precision,
        threading.active_count(),
    )


def test_calls_that_overlap_in_threads():
    before = global_state()
    calls = [{"solver": "qr"}, {"solver": "cg"}, {"backend": "jax"}, {}] * 4
    with ThreadPoolExecutor(6) as pool:
        fits = list(pool.map(lambda options: linreg.ols(X, Y, **options), calls))
    assert global_state() == before
    for fit in fits:
        assert_allclose(fit.coef, np.arange(1, 9), rtol=1e-6)


def test_an_interruption_in_the_middle_of_a_pass():
    def interrupt(first, second):
        raise KeyboardInterrupt

    before = global_state()
    with pytest.raises(KeyboardInterrupt):
        NUMPY.fold(lambda backend, block: 1, Rows(X), merge=interrupt)
    assert global_state() == before


def test_the_users_thread_limit_is_respected():
    with threadpool_limits(1):
        workers = NUMPY.fold(lambda b, block: {threading.get_ident()}, Rows(X), merge=set.union)
    assert len(workers) == 1


def test_the_passes_of_one_solve_share_their_threads():
    with threadpool_limits(3), NUMPY.small_algebra():
        passes = [
            NUMPY.fold(lambda b, block: {threading.current_thread()}, Rows(X), merge=set.union)
            for _ in range(10 + os.cpu_count())
        ]
    workers = set.union(*passes) - {threading.current_thread()}
    assert len(workers) <= os.cpu_count()
    assert not any(worker.is_alive() for worker in workers)


FORK_DURING_A_PASS = """
import os, threading, numpy as np, linreg
from threadpoolctl import threadpool_info
from linreg.backends import NUMPY, Rows

X = np.random.default_rng(0).random((60_000, 8))
counts = lambda: [library["num_threads"] for library in threadpool_info()]
linreg.ols(X, X[:, 0])
before, inside, leave = counts(), threading.Event(), threading.Event()
block = lambda backend, rows: inside.set() or leave.wait()
threading.Thread(target=NUMPY.fold, args=(block, Rows(X))).start()
inside.wait()
if (child := os.fork()) == 0:
    right = abs(linreg.ols(X, X[:, 0]).coef[0] - 1) < 1e-12
    os._exit(0 if right and counts() == before else 1)
leave.set()
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_worker_forked_during_a_pass():
    assert subprocess.run([sys.executable, "-c", FORK_DURING_A_PASS], timeout=60).returncode == 0


def test_batched_factorisations_on_jax_from_several_threads():
    """XLA's batched LAPACK calls can deadlock, so a process of its own has a time limit."""
    script = (
        "import numpy as np, linreg; from concurrent.futures import ThreadPoolExecutor\n"
        "X = np.random.default_rng(0).standard_normal((144, 400, 12))\n"
        "fit = lambda _: linreg.ols(X, X.sum(-1), solver='qr', backend='jax').coef\n"
        "assert np.allclose(list(ThreadPoolExecutor(4).map(fit, range(12))), 1)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0

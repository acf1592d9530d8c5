"""The contract of every primitive, on every backend, against plain NumPy and SciPy."""

import functools
import importlib
import sys
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
from backend_checks import (
    check_gradient,
    check_gram,
    problem,
    run,
    textbook_gradient,
    textbook_gram,
)

from linreg import backends
from linreg.backends import Frame, Rows, Units, cpu_launch
from linreg.backends.trees import merge_pairwise, tree_map

normal = np.random.default_rng(0).standard_normal
close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-12)
equal = np.testing.assert_array_equal
SQUARES = normal((20, 9, 4))
DEFINITE = SQUARES.mT @ SQUARES


@pytest.fixture
def small_blocks(backend, monkeypatch):
    monkeypatch.setattr(backend, "block_bytes", 1024)


# The device


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "?"])
def test_round_trip_keeps_values_dtype_and_owner(backend, dtype):
    values = np.array([[2**40 + 5, 0, 1 / 3]]).astype(dtype)
    array = backend.to_device(values)
    assert backends.of(array) is backend
    equal(backend.to_host(backend.synchronize(backend.to_device(array))), values, strict=True)


@pytest.mark.parametrize("backend", ["numpy", "jax", "cupy"], indirect=True)
@pytest.mark.usefixtures("small_blocks")
def test_any_host_layout_arrives(backend):
    values = normal((3, 40, 6))
    layouts = values.T, values[::-1, ::3, 1:], values.astype(">f8"), values[:, :0], values[0, 0, 0]
    for host in (*layouts, np.broadcast_to(values[0, 0], (50, 6)), values[0].tolist()):
        equal(backend.to_host(backend.to_device(host)), host)


@pytest.mark.parametrize("value", [[1.0], 1.0, np.float64(1), None, "text"])
def test_plain_values_have_no_backend(value):
    assert backends.of(value) is None


def test_unusable_backends_give_the_remedy(monkeypatch):
    with pytest.raises(ValueError, match="numpy, cupy, jax"):
        backends.get("torch")
    monkeypatch.setitem(sys.modules, "linreg.backends.cupy", None)
    with pytest.raises(backends.BackendUnavailableError, match="cupy-cuda12x or cupy-cuda13x"):
        backends._load.__wrapped__("cupy")


def test_numerics_are_float64_and_silent(backend):
    values = np.array([[1 + 2**-40, 0.0]])
    product, quotient = run(backend, lambda a: (a @ a.mT, a / a), values)
    equal(product, [[1 + 2**-39]])
    equal(quotient, [[1, np.nan]])


def test_read_mixes_numbers_and_arrays(backend):
    with backend.numerics():
        array = backend.to_device(np.array([[1 / 3]]))
        assert backend.read([2.0, array, 5, -array]) == [2, 1 / 3, 5, -1 / 3]


def test_device_facts(backend):
    assert backend.dtype_name(backend.to_device(np.ones(1, "f4"))) == "float32"
    assert backend.free_memory() > 2**20
    assert backend.device_name()
    assert not backend.is_traced((backend.to_device(np.ones(1)), None))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_normal_follows_its_seed(backend, dtype):
    first, again, other = (
        backend.to_host(backend.random_normal(seed, (100, 40), dtype)) for seed in (1, 1, 2)
    )
    assert (first.shape, first.dtype) == ((100, 40), dtype)
    equal(first, again)
    assert abs(first.mean()) < 0.1
    assert abs((first - other).var() - 2) < 0.2


# Control flow


def test_loops_and_branches(backend):
    xp = backend.xp

    def program(start, growth):
        grown = backend.while_loop(lambda x: xp.all(x < 100), lambda x: x * growth, start)
        powers = backend.repeat(
            3, lambda i, buffer: backend.put(buffer, i, growth ** (i + 1)), backend.zeros((3, 2))
        )
        choices = (backend.cond(xp.all(start > a), lambda: start, lambda: -start) for a in (0, 2))
        return grown, powers, *choices

    grown, powers, yes, no = run(backend, backend.jit(program), np.ones(1), np.array([2.0, 3.0]))
    equal(grown, [32, 243])
    equal(powers, [[2, 3], [4, 9], [8, 27]])
    equal([yes, no], [[1], [-1]])


def test_compiled_functions_take_constants(backend):
    @backends.compiled
    def repeated(backend, array, *, times):
        return backend.xp.concat([array] * times)

    equal(run(backend, lambda a: repeated(backend, a, times=3), np.ones(2)), np.ones(6))


def test_tasks_keep_their_order_and_their_errors(backend):
    assert backend.run_tasks(lambda task: task**2, range(9), list) == [i**2 for i in range(9)]
    with pytest.raises(ZeroDivisionError):
        backend.run_tasks(lambda task: 1 / task, range(-3, 3), list)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8])
def test_pairwise_merging_keeps_order(count):
    assert merge_pairwise(str.__add__, "abcdefgh"[:count]) == "abcdefgh"[:count]


@pytest.mark.parametrize("size", [0, 2, 5])
def test_map_members_shares_what_has_one_member(backend, size):
    own, shared = normal((5, 2, 2)), normal((1, 2, 2))
    total, none = run(
        backend, lambda *a: backend.map_members(lambda a, b: (a + b, None), a, size), own, shared
    )
    equal(total, own + shared)
    assert none is None


@pytest.mark.parametrize("needed", ["00000", "11111", "01001", "00100", "10000"])
def test_revise_changes_the_members_that_need_it(backend, needed):
    needed = np.array([flag == "1" for flag in needed])[:, None, None]
    old, own, shared = normal((5, 2, 2)), normal((5, 2, 2)), normal((1, 2, 2))

    def revise(needed, old, *arguments):
        return backend.revise(needed, (old, old), lambda a, b: (a + b, b), *arguments)

    for function in (revise, backend.jit(revise)):
        first, second = run(backend, function, needed, old, own, shared)
        equal(first, np.where(needed, own + shared, old))
        equal(*np.broadcast_arrays(second, np.where(needed, shared, old)))


# Small arrays


def test_small_array_helpers(backend):
    square, wide = normal((20, 2, 2)), normal((1, 2, 3))

    def helpers(a, b):
        return (
            backend.join([a, b], axis=-1),
            backend.diagonal(a),
            backend.column_sums(a),
            backend.column_maxima(a),
            backend.matmul(a, b),
            backend.cross(a, b),
            backend.eye(2, 3) + backend.zeros((2, 3)) + backend.double(backend.arange(3)),
        )

    expected = (
        np.concat([square, wide.repeat(20, 0)], axis=-1),
        square[:, [0, 1], [0, 1], None],
        square[:, :1] + square[:, 1:],
        np.maximum(square[:, :1], square[:, 1:]),
        np.einsum("bij,jk->bik", square, wide[0]),
        np.einsum("bji,jk->bik", square, wide[0]),
        np.array([[1.0, 1, 2], [0, 2, 2]]),
    )
    members_adjacent = np.asfortranarray(square)
    for layout in (square, members_adjacent):
        tree_map(
            functools.partial(close, strict=True), run(backend, helpers, layout, wide), expected
        )


# Factorisations


@pytest.mark.parametrize("members", [0, slice(3), slice(None)], ids=["one", "few", "many"])
def test_inverse_cholesky(backend, members):
    expected = np.stack([scipy.linalg.inv(scipy.linalg.cholesky(each)) for each in DEFINITE])
    close(run(backend, backend.inverse_cholesky, DEFINITE[members]), expected[members])


@pytest.mark.parametrize(
    "bad",
    [
        np.diag([1.0, 1, 1, -1]),
        np.diag([1.0, 0, 1, 1]),
        np.diag([1.0, 1, 1, 0]),
        np.diag([1.0, np.nan, 1, 1]),
        np.ones((4, 4)),
        1 - 0.75 * np.eye(4),
    ],
    ids=["negative", "zero", "zero last", "nan", "singular", "indefinite"],
)
def test_a_failed_cholesky_is_nan_and_harms_no_other(backend, bad):
    assert np.isnan(run(backend, backend.inverse_cholesky, bad)).any()
    for count in (3, 20):
        batch = DEFINITE[:count].copy()
        batch[1] = bad
        roots = run(backend, backend.inverse_cholesky, batch)
        assert np.isnan(roots[1]).any()
        close(np.delete(roots @ roots.mT, 1, 0), np.linalg.inv(np.delete(batch, 1, 0)))


@pytest.mark.parametrize(
    ("uppers", "rights"), [(0, 0), (slice(3), slice(3)), (slice(1), slice(3)), (slice(3), slice(1))]
)
def test_solve_triangular(backend, uppers, rights):
    upper, right = np.triu(DEFINITE)[uppers], SQUARES[:, :4, :2][rights]
    close(*np.broadcast_arrays(upper @ run(backend, backend.solve_triangular, upper, right), right))


@pytest.mark.parametrize("pivot", [0, np.nan])
def test_a_singular_triangle_gives_no_finite_answer(backend, pivot):
    upper, right = np.triu(DEFINITE[:3]), SQUARES[:3, :4, :2]
    upper[1, 2, 2] = pivot
    solved = run(backend, backend.solve_triangular, upper, right)
    assert not np.isfinite(solved[1]).all()
    close((upper[::2] @ solved[::2]), right[::2])
    assert not np.isfinite(run(backend, backend.solve_triangular, upper[1], right[1])).all()


@pytest.mark.parametrize("matrix", [SQUARES[0], SQUARES[:3].mT], ids=["tall", "wide batch"])
def test_qr_and_svd(backend, matrix):
    R, (U, values, V) = run(backend, lambda a: (backend.qr_factor(a), backend.svd(a)), matrix)
    assert R.shape[-2] == 4
    equal(R, np.triu(R))
    close(R.mT @ R, matrix.mT @ matrix)
    close((U * values) @ V.mT, matrix)
    close(values[..., 0, :], np.linalg.svdvals(matrix))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_qr_and_svd_confine_a_bad_member(backend, bad):
    matrix = SQUARES[:3].mT.copy()
    matrix[1, 2, 0] = bad
    R, (_, values, _), finite = run(
        backend, lambda a: (backend.qr_factor(a), backend.svd(a), backend.all_finite(a)), matrix
    )
    equal(finite.ravel(), [True, False, True])
    assert np.isnan(values[1]).all()
    assert not np.isfinite(R[1]).all()
    close(values[::2, 0], np.linalg.svdvals(matrix[::2]))
    close(np.linalg.svdvals(R[::2]), values[::2, 0])


# Passes over the data

PASSES = {
    "plain": {},
    "weights": {"weighted": True},
    "integers": {"dtype": "i4", "layout": "F"},
    "float32": {"dtype": "f4", "weighted": True, "constant": 0.0},
    "many targets": {"k": 6},
    "batch": {"members": 3, "weighted": True},
    "shared X": {"members": 3, "weighted": True, "shared": "XY"},
    "own Y": {"members": 3, "weighted": True, "shared": "X"},
}


def both_passes(backend):
    return backend.jit(lambda *data: (backend.gram(*data[:2]), backend.gradient(*data)))


@pytest.mark.parametrize("case", PASSES.values(), ids=PASSES)
@pytest.mark.usefixtures("small_blocks")
def test_gram_and_gradient(backend, case):
    rows, frame, theta = problem(61, 3, **case)
    check_gram(backend, rows, frame)
    check_gradient(backend, rows, frame, theta)


@pytest.mark.usefixtures("small_blocks")
def test_column_moments(backend):
    rows, frame, _ = problem(61, 3, **PASSES["shared X"])
    zz, zy, yy = textbook_gram(rows, frame)
    sums, squares = run(backend, backend.jit(backend.column_moments), rows, frame)
    close(sums, np.concat([zz[:, :1], zy[:, :1]], axis=-1).mT)
    close(squares[..., 0], np.concat([np.linalg.diagonal(zz), yy[:, 0]], axis=-1))


@pytest.mark.usefixtures("small_blocks")
def test_apply_converts_to_the_dtype_of_the_coefficients(backend):
    X, coef = np.arange(300, dtype="i4").reshape(100, 3), normal((3, 2))
    close(run(backend, backend.apply, X, coef), X @ coef, strict=True)


def test_gram_in_single_precision_is_shifted_first(backend):
    rows, frame, _ = problem(61, 3, offset=1e9)
    check_gram(backend, rows, frame, single=True)


def test_gradient_takes_no_target_as_zeros(backend):
    rows, frame, theta = problem(61, 3)
    check_gradient(backend, rows._replace(Y=None), frame, theta)


def test_units_bring_extreme_values_into_range(backend):
    rows, frame, theta = problem(61, 3, weighted=True)
    x, y, weight = (
        np.array([[2.0**900, 1, 2.0**-900]]),
        np.array([[2.0**800]]),
        np.array([[4.0**99]]),
    )
    extreme = Rows(rows.X * x, rows.Y * y, rows.weights * weight)
    scaled = Frame(frame.x_shift * x, frame.y_shift * y, 1.0, Units(1 / x, 1 / y, 1 / weight))
    expected = textbook_gram(rows, frame), textbook_gradient(rows, frame, theta)
    tree_map(close, run(backend, both_passes(backend), extreme, scaled, theta), expected)


@pytest.mark.parametrize("n", [1, 32, 33, 700])
@pytest.mark.usefixtures("small_blocks")
def test_fold_meets_each_row_once_and_in_order(backend, n):
    def summary(backend, block):
        return backend.column_sums(block.X), block.tags[:1, :], block.tags[-1:, :]

    def merge(early, late):
        return early[0] + late[0], early[1], late[2]

    X, tags = np.arange(3.0 * n).reshape(n, 3), np.arange(n)[:, None]
    fold = backend.jit(lambda rows: backend.fold(summary, rows, merge=merge))
    total, first, last = run(backend, fold, Rows(X, tags=tags))
    equal(total[0], X.sum(axis=0))
    equal([first, last], [[[0]], [[n - 1]]])


@pytest.mark.parametrize(
    ("n", "case"),
    [(61, {}), (1100, {}), (61, PASSES["weights"]), (61, PASSES["shared X"])],
    ids=["short", "long", "weights", "shared X"],
)
def test_anchor_is_a_value_from_a_row_that_counts(backend, n, case):
    rows, _, _ = problem(n, 3, **case)
    counts = True if rows.weights is None else rows.weights > 0
    for anchor, values in zip(run(backend, backend.jit(backend.anchor), rows), rows, strict=False):
        assert (anchor.dtype, anchor.shape[-2]) == (np.float64, 1)
        assert ((values == anchor) & counts).any(axis=-2).all()


@pytest.mark.parametrize("batch", [(), (2,)])
def test_take_and_scatter_rows(backend, batch):
    values, factors = normal((*batch, 6, 3)), normal((6, 2))
    targets = np.array([[0, 0], [3, 1], [1, 3], [0, 1], [3, 3], [1, 0]])

    def both(values, targets, factors):
        taken = backend.take_rows(Rows(values), targets[:, 0]).X
        return taken, backend.scatter_rows(values, targets, factors, 5)

    taken, scattered = run(backend, backend.jit(both), values, targets, factors)
    equal(taken, values[..., targets[:, 0], :])
    matrix = np.zeros((5, 6))
    for (row, column), target in np.ndenumerate(targets):
        matrix[target, row] += factors[row, column]
    close(scattered, matrix @ values)


@pytest.mark.parametrize("case", [{}, {"weighted": True, "k": 2}, {"constant": 0}])
def test_jax_writes_out_the_gram_matrices_of_many_tiny_problems(case):
    check_gram(backends.get("jax"), *problem(37, 3, members=256, **case)[:2])


def test_jax_makes_a_column_of_a_large_array_and_leaves_it_usable():
    backend, values = backends.get("jax"), np.arange(2.0**17)
    given = backend.to_device(mutable := values.copy())
    mutable[:] = 0
    column = backend.as_column(given)
    given.delete()
    assert column.dtype == np.float64
    assert not column.committed
    equal(backend.to_host(column), values[:, None])


# The compiled CPU kernels


@pytest.fixture
def numba_backend(monkeypatch):
    """The NumPy backend, made to use its kernels at any size and to fail if it does not."""
    importlib.import_module("linreg.backends.cpu_kernels")
    monkeypatch.setattr(cpu_launch, "USE_SIZE", 0)
    monkeypatch.setattr(backends.NUMPY, "fold", None)
    return backends.NUMPY


KINDS = [("f8", "C"), ("f8", "F"), ("f8", "strided"), ("f4", "C"), ("f4", "F")]


@pytest.mark.parametrize("dtype", ["i8", "u1", "?", "f2", ">f8"])
@pytest.mark.parametrize("case", [{}, {"layout": "F"}, PASSES["batch"], PASSES["shared X"]])
def test_kernels_convert_other_dtypes_in_small_tasks(numba_backend, monkeypatch, dtype, case):
    monkeypatch.setattr(cpu_launch, "_CONVERTED_SIZE", 200)
    rows, frame, theta = problem(130, 5, **{**case, "dtype": dtype, "weighted": False})
    check_gram(numba_backend, rows, frame)
    check_gradient(numba_backend, rows, frame, theta)


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
@pytest.mark.parametrize("weighted", [False, True])
def test_kernels_at_every_width(numba_backend, dtype, layout, weighted):
    for p in (*range(1, 52), 94, 95, 253, 254):
        case = {"dtype": dtype, "layout": layout, "weighted": weighted, "constant": p % 2}
        rows, frame, theta = problem(130 + p % 4, p, k=1 + p % 3, **case)
        check_gram(numba_backend, rows, frame)
        if layout != "strided":  # the gradient kernel needs dense rows or columns
            check_gradient(numba_backend, rows, frame, theta)
        check_gram(numba_backend, rows, frame, single=True)


@pytest.mark.parametrize("p", [3, 9])
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 63, 64, 65, 513])
def test_kernels_at_every_length_in_batches_and_tasks(numba_backend, monkeypatch, n, p):
    for task_size in (2**20, 200):
        monkeypatch.setattr(cpu_launch, "_TASK_SIZE", task_size)
        for case in ({}, {"members": 1}, PASSES["batch"], PASSES["shared X"], PASSES["own Y"]):
            rows, frame, theta = problem(n, p, **case)
            check_gram(numba_backend, rows, frame)
            check_gradient(numba_backend, rows, frame, theta)
            check_gradient(numba_backend, rows._replace(Y=None), frame, theta)


@pytest.mark.parametrize("p", [3, 9])
def test_kernels_keep_digits_under_an_offset(numba_backend, p):
    rows, frame, theta = problem(200, p, offset=1e12)
    check_gram(numba_backend, rows, frame)
    check_gradient(numba_backend, rows, frame, theta)


@pytest.mark.parametrize("p", [3, 9])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("field", ["X", "Y", "weights"])
def test_kernels_report_a_bad_value_in_its_member_alone(numba_backend, p, bad, field):
    rows, frame, theta = problem(67, p, members=3)
    rows = rows._replace(weights=np.ones((3, 67, 1)))
    getattr(rows, field)[1, -1, -1] = bad
    gram, gradient = run(numba_backend, both_passes(numba_backend), rows, frame, theta)
    for result in (gram.zy, gradient.zr, gradient.rr):
        equal(np.isfinite(result).all(axis=(1, 2)), [True, False, True])


@pytest.mark.parametrize(("dtype", "layout"), KINDS)
@pytest.mark.parametrize(
    "case", [{}, {"weighted": True, "k": 2}, PASSES["batch"], PASSES["shared X"]]
)
def test_the_doubled_gradient_has_twice_the_digits(numba_backend, monkeypatch, dtype, layout, case):
    monkeypatch.setattr(cpu_launch, "_TASK_SIZE", 400)
    rows, frame, theta = problem(150, 3, **{**case, "dtype": dtype, "layout": layout})
    high, low = numba_backend.doubled_gradient(rows, frame, (theta, theta * 2.0**-60))
    exact = np.frompyfunc(lambda value: Fraction(float(value)), 1, 1)
    weights = np.ones_like(rows.Y[..., :1]) if rows.weights is None else rows.weights
    X, Y = (
        exact(np.where(weights == 0, 0, values)) - exact(shift)
        for values, shift in zip(rows[:2], frame[:2], strict=True)
    )
    Z = np.concat([X[..., :1] * 0 + Fraction(frame.constant), X], axis=-1)
    residual = Y - Z @ (exact(theta) * (1 + Fraction(1, 2**60)))
    expected = Z.mT @ (exact(weights) * residual)
    assert np.abs(exact(high) + exact(low) - expected).max() < 1e-29 * np.abs(expected).max()

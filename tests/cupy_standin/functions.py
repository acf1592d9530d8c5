"""The `cupy` namespace. A function takes CuPy's arguments, or the common ones among them."""

import functools

import numpy as np

from cupy_standin import ledger
from cupy_standin.array import (
    elementwise,
    launch,
    launch_and_wait,
    matmul,
    ndarray,
    require_arrays,
    require_operands,
    resolve_index,
    upload,
    view,
    wrap,
)
from cupy_standin.cuda import MemoryPool
from cupy_standin.raw_kernel import RawKernel

_FROM_NUMPY = """
    bool bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128 dtype generic number integer signedinteger unsignedinteger floating
    complexfloating e inf nan newaxis pi finfo iinfo isdtype issubdtype broadcast_shapes
"""
_UFUNCS = """
    abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
    bitwise_xor ceil conj copysign cos cosh divide equal exp exp2 expm1 floor floor_divide fmax fmin
    frexp greater greater_equal hypot invert isfinite isinf isnan ldexp left_shift less less_equal
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative nextafter not_equal positive power reciprocal remainder right_shift rint sign
    signbit sin sinh sqrt square subtract tan tanh trunc
"""


class ufunc:
    def __init__(self, function):
        self._function = function

    def __call__(self, *operands, out=None, dtype=None):
        return elementwise(self._function, *operands, out=out, dtype=dtype)

    def at(self, a, indices, b=None):
        require_operands(a, b)
        index, sources = resolve_index(a, indices)
        launch(lambda a, b, *_: self._function.at(a, index, b), a, b, *sources, writes=[a])


def _on_array(function, first, *arguments, **options):
    require_arrays(*(first if isinstance(first, list | tuple) else [first]))
    return launch(function, first, *arguments, **options)


def _like_numpy(run, signatures):
    """NumPy's functions, held to a signature, which is given as a lambda."""

    def held(name, signature):
        @functools.wraps(signature)
        def call(*arguments, **options):
            signature(*arguments, **options)
            return run(getattr(np, name), *arguments, **options)

        return call

    return {name: held(name, each) for names, each in signatures.items() for name in names.split()}


_REDUCTIONS = _like_numpy(
    _on_array,
    {
        "all any max min argmax argmin": lambda a, axis=None, *, keepdims=False: ...,
        "sum prod mean": lambda a, axis=None, dtype=None, *, keepdims=False: ...,
        "std var": lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: ...,
        "cumsum cumprod": lambda a, axis=None, dtype=None: ...,
    },
)
_KERNELS = _like_numpy(
    _on_array,
    {
        "sort argsort": lambda a, axis=-1, kind=None: ...,
        "count_nonzero": lambda a, axis=None: ...,
        "concatenate stack": lambda tup, axis=0: ...,
        "hstack vstack": lambda tup: ...,
        "tril triu": lambda m, k=0: ...,
        "trace": lambda a, offset=0, axis1=0, axis2=1, dtype=None: ...,
        "roll": lambda a, shift, axis=None: ...,
        "repeat": lambda a, repeats, axis=None: ...,
        "tile": lambda A, reps: ...,
        "diff": lambda a, n=1, axis=-1, prepend=None, append=None: ...,
        "round": lambda a, decimals=0: ...,
        "clip": lambda a, a_min, a_max: ...,
        "searchsorted": lambda a, v, side="left", sorter=None: ...,
        "tensordot": lambda a, b, axes=2: ...,
        "outer": lambda a, b: ...,
        "zeros_like ones_like": lambda a, dtype=None: ...,
        "full_like": lambda a, fill_value, dtype=None: ...,
    },
)
_CREATION = _like_numpy(
    functools.partial(launch, layout="K"),
    {
        "zeros ones": lambda shape, dtype=float, order="C": ...,
        "full": lambda shape, fill_value, dtype=None, order="C": ...,
        "eye": lambda N, M=None, k=0, dtype=float: ...,
        "linspace": lambda start, stop, num=50, endpoint=True, *, dtype=None: ...,
    },
)
_VIEWS = _like_numpy(
    view,
    {
        "reshape": lambda a, newshape, /: ...,
        "ravel": lambda a: ...,
        "transpose": lambda a, axes=None: ...,
        "moveaxis": lambda a, source, destination: ...,
        "swapaxes": lambda a, axis1, axis2: ...,
        "expand_dims": lambda a, axis: ...,
        "squeeze flip": lambda a, axis=None: ...,
        "broadcast_to": lambda array, shape: ...,
        "diagonal": lambda a, offset=0, axis1=0, axis2=1: ...,
    },
)
_SHAPED_BY_VALUES = _like_numpy(
    launch_and_wait,
    {
        "nonzero": lambda a: ...,
        "bincount": lambda x, weights=None, *, minlength=None: ...,
        "unique": lambda ar, return_index=False, return_inverse=False, return_counts=False, *,
        equal_nan=True: ...,
    },
)  # fmt: skip
for _name in _REDUCTIONS.keys() - {"prod"}:
    setattr(ndarray, _name, _REDUCTIONS[_name])


def array(obj, dtype=None, copy=True, order="K"):
    if not isinstance(obj, ndarray):
        return upload(obj, dtype, order or "K")
    if obj.device.id != ledger.current.device:
        obj = wrap(obj._values.copy("K"))
    return obj.astype(dtype or obj.dtype, order or "K", copy=bool(copy))


def asarray(a, dtype=None, order=None):
    return array(a, dtype, None, order)


def ascontiguousarray(a, dtype=None):
    require_arrays(a)
    return a.astype(dtype or a.dtype, "C", copy=False)


def asfortranarray(a, dtype=None):
    require_arrays(a)
    return a.astype(dtype or a.dtype, "F", copy=False)


def asnumpy(a, stream=None, order="C"):
    return a.get(stream, order) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array):
    """No other library here has memory on the device."""
    require_arrays(array)
    return array.view()


def empty(shape, dtype=float, order="C"):
    """Filled with rubbish, as memory from the pool may be."""
    rubbish = np.nan if np.dtype(dtype).kind == "f" else 113
    return wrap(np.full(shape, rubbish, dtype, order))


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


def arange(start, stop=None, step=1, dtype=None):
    start, stop = (0, start) if stop is None else (start, stop)
    return elementwise(np.arange, start, stop, step, dtype=dtype)


def where(condition, x=None, y=None):
    require_arrays(condition)
    return elementwise(np.where, condition, x, y)


def take(a, indices, axis=None):
    indices = indices if isinstance(indices, ndarray) else upload(indices)
    return _on_array(np.take, a, indices, axis, mode="wrap")


def take_along_axis(a, indices, axis):
    require_arrays(indices)
    return _on_array(lambda a, i: np.take_along_axis(a, i % a.shape[axis], axis), a, indices)


def broadcast_arrays(*args):
    shape = np.broadcast_shapes(*(each.shape for each in args))
    return tuple(view(np.broadcast_to, each, shape) for each in args)


def result_type(*arrays_and_dtypes):
    return np.result_type(*(a.dtype if isinstance(a, ndarray) else a for a in arrays_and_dtypes))


def can_cast(from_, to, casting="safe"):
    return np.can_cast(result_type(from_), to, casting)


def is_available():
    return True


def get_default_memory_pool():
    return MemoryPool()


def get_default_pinned_memory_pool():
    return MemoryPool()


class Generator:
    """It has no `normal`, `choice` or `permutation`."""

    def __init__(self, seed):
        self._host = np.random.default_rng(seed)

    def standard_normal(self, size=None, dtype=np.float64):
        return launch(self._host.standard_normal, size, dtype)

    def random(self, size=None, dtype=np.float64):
        return launch(self._host.random, size, dtype)


def default_rng(seed=None):
    return Generator(seed)


_WRITTEN_OUT = (
    RawKernel, arange, array, asarray, ascontiguousarray, asfortranarray, asnumpy,
    broadcast_arrays, can_cast, empty, empty_like, get_default_memory_pool,
    get_default_pinned_memory_pool, is_available, ndarray, result_type, take, take_along_axis,
    from_dlpack, where,
)  # fmt: skip
MODULES = {
    "cupy": {name: getattr(np, name) for name in _FROM_NUMPY.split()}
    | {name: ufunc(getattr(np, name)) for name in _UFUNCS.split()}
    | {each.__name__: each for each in _WRITTEN_OUT}
    | (_REDUCTIONS | _KERNELS | _CREATION | _VIEWS | _SHAPED_BY_VALUES)
    | {"matmul": lambda *args: matmul(*args), "__version__": "14.2.0"},
    "cupy.random": {"default_rng": default_rng},
    "cupy.fft": {},
}

"""The opaque array, and the three things that can be done with it: view, launch and transfer."""

import operator
import types

import numpy as np

from cupy_standin import ledger

_SCALARS = (bool, int, float, complex, np.number, np.bool_)


def wrap(values):
    values = np.asarray(values)
    if values.dtype.char not in "?bhilqBHILQefdFD":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    array = object.__new__(ndarray)
    array._values, array._memory = values, ledger.allocation(values)
    return array


def require_arrays(*arrays):
    for array in arrays:
        if not isinstance(array, ndarray):
            raise TypeError(f"Unsupported type {type(array)}")


def require_operands(*operands):
    require_arrays(*(operand for operand in operands if not isinstance(operand, _SCALARS)))


def _unwrap(argument, found):
    if isinstance(argument, ndarray):
        found.append(argument._memory)
        return argument._values
    if isinstance(argument, np.ndarray):
        require_arrays(argument)
    if isinstance(argument, tuple | list):
        return type(argument)(_unwrap(each, found) for each in argument)
    return argument


def launch(function, *arguments, writes=(), layout="C", **options):
    """Run a NumPy function as a kernel. As in CuPy, results are C-ordered whatever went in."""
    reads = []
    arguments = _unwrap(arguments, reads)
    out = options.pop("out", None)
    options = {name: _unwrap(value, reads) for name, value in options.items()}
    if out is not None:
        options["out"], writes = _unwrap(out, reads), (out,)
    if any(memory.device != ledger.current.device for memory in reads):
        raise ValueError("The device where the array resides is different from the current device")
    with np.errstate(all="ignore"):
        result = function(*arguments, **options)
    ledger.count(launches=1)
    if not writes:
        parts = result if isinstance(result, tuple) else (result,)
        writes = tuple(wrap(np.asarray(part, order=layout)) for part in parts)
        out = writes if isinstance(result, tuple) else writes[0]
    ledger.access(reads, [array._memory for array in writes])
    return out


def launch_and_wait(function, *arguments, **options):
    """For a result whose shape depends on the values."""
    result = launch(function, *arguments, **options)
    ledger.synchronize(ledger.current.timeline.after)
    return result


def view(function, array, *arguments, **options):
    """Free, unless the layout forces a copy."""
    require_arrays(array)
    result = function(array._values, *arguments, **options)
    if ledger.owner(result) is ledger.owner(array._values):
        return wrap(result)
    return launch(lambda _: result, array, layout="K")


def upload(host, dtype=None, order="K"):
    host = np.asarray(host)
    dtype = np.dtype(dtype or host.dtype)
    array = wrap(np.empty_like(host, dtype.newbyteorder("="), order))
    _send(array, host, ledger.current.timeline)
    return array


def _send(array, host, timeline):
    with np.errstate(all="ignore"):
        array._values[...] = host
    ledger.count(uploads=1, upload_bytes=array.nbytes)
    moment = ledger.access([], [array._memory], timeline)
    if id(ledger.owner(host)) in ledger.pinned:
        ledger.watch_upload(moment, host)


def matmul(left, right):
    """With the copies that CuPy makes before it calls cuBLAS."""
    require_arrays(left, right)
    dtype, batched = np.result_type(left.dtype, right.dtype), max(left.ndim, right.ndim) > 2

    def suited(operand):
        flags = operand._values.flags
        if operand.dtype == dtype and (flags.c_contiguous or (flags.f_contiguous and not batched)):
            return operand
        ledger.count(hidden_copy_bytes=operand.size * dtype.itemsize)
        return operand.astype(dtype, "C")

    return launch(np.matmul, suited(left), suited(right))


def resolve_index(array, index):
    """The index for NumPy, with integer arrays wrapped into range, and the arrays that it held."""
    parts = [
        upload(part) if isinstance(part, list | np.ndarray) else part
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    sources = [part for part in parts if isinstance(part, ndarray)]

    def axes_used(part):
        if isinstance(part, ndarray) and part.dtype == bool:
            return part.ndim
        return int(part is not None and part is not Ellipsis)

    axis, resolved = 0, []
    for part in parts:
        values = getattr(part, "_values", part)
        if isinstance(part, ndarray) and part.dtype.kind in "iu":
            values = values.astype(np.int64) % max(1, array.shape[axis])
        resolved.append(values)
        axis += array.ndim - sum(map(axes_used, parts)) if part is Ellipsis else axes_used(part)
    return tuple(resolved), sources


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_memory", "_values")
    __array_ufunc__ = None
    __hash__ = None

    shape = property(lambda self: self._values.shape)
    strides = property(lambda self: self._values.strides)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    nbytes = property(lambda self: self._values.nbytes)
    itemsize = property(lambda self: self._values.itemsize)
    T = property(lambda self: wrap(self._values.T))
    mT = property(lambda self: wrap(self._values.mT))
    data = property(lambda self: types.SimpleNamespace(ptr=self._values.ctypes.data))

    @property
    def flags(self):
        flags = self._values.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )

    @property
    def device(self):
        from cupy_standin.cuda import Device

        return Device(self._memory.device)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def get(self, stream=None, order="C"):
        timeline = ledger.current.timeline if stream is None else stream._timeline
        ledger.access([self._memory], [], timeline)
        ledger.count(downloads=1, download_bytes=self.nbytes)
        ledger.synchronize(timeline.after)
        return np.array(self._values, order=order)

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray):
            raise TypeError("Only numpy.ndarray can be set to cupy.ndarray")
        if arr.dtype != self.dtype:
            raise TypeError(f"{arr.dtype} array cannot be set to {self.dtype} array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        _send(self, arr, ledger.current.timeline if stream is None else stream._timeline)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __reduce__(self):
        return upload, (self.get(),)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        index, sources = resolve_index(self, index)
        if not sources:
            whole = index if Ellipsis in index else (*index, ...)  # a view, never a NumPy scalar
            return wrap(self._values[whole])
        run = launch_and_wait if any(each.dtype == bool for each in sources) else launch
        return run(lambda values, *_: values[index], self, *sources)

    def __setitem__(self, index, value):
        require_operands(value)
        index, sources = resolve_index(self, index)
        masked = any(each.dtype == bool for each in sources)
        run = launch_and_wait if masked and getattr(value, "ndim", 0) else launch
        run(lambda a, b, *_: operator.setitem(a, index, b), self, value, *sources, writes=[self])

    def __matmul__(self, other):
        return matmul(self, other)

    def __rmatmul__(self, other):
        return matmul(other, self)

    def astype(self, dtype, order="K", *, copy=True):
        laid_out = order == "K" or self._values.flags[f"{order}_CONTIGUOUS"]
        if not copy and self.dtype == dtype and laid_out:
            return self
        return launch(np.ndarray.astype, self, dtype, order, layout="K")

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def reshape(self, *shape):
        return view(np.ndarray.reshape, self, *shape)

    def transpose(self, *axes):
        return view(np.ndarray.transpose, self, *axes)

    def ravel(self):
        return view(np.ravel, self)

    def view(self, dtype=None):
        return wrap(self._values.view(dtype or self.dtype))

    def fill(self, value):
        self[...] = value


def elementwise(function, *operands, **options):
    require_operands(*operands)
    return launch(function, *operands, **options)


def _add_operators():
    binary = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
        "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "and": np.bitwise_and,
        "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
        "rshift": np.right_shift,
    }  # fmt: skip
    others = {
        "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
        "ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "abs": np.abs,
        "invert": np.invert,
    }  # fmt: skip
    for name, function in (binary | others).items():
        setattr(ndarray, f"__{name}__", lambda *operands, f=function: elementwise(f, *operands))
    for name, function in binary.items():
        setattr(ndarray, f"__r{name}__", lambda a, b, f=function: elementwise(f, b, a))
        setattr(ndarray, f"__i{name}__", lambda a, b, f=function: elementwise(f, a, b, out=a))


_add_operators()

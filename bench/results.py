"""The record of a run: one JSON file, rewritten whole after every row."""

import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

FORMAT_VERSION = 1
FILE_NAME = "results.json"
_PACKAGES = (
    "linreg-xp", "numpy", "scipy", "numba", "jax", "cupy-cuda12x", "cupy-cuda13x", "scikit-learn",
    "scikit-learn-intelex", "torch", "lineax", "cuml-cu12", "cuml-cu13", "statsmodels", "dask",
    "dask-ml",
)  # fmt: skip
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "XLA_FLAGS")

Location = str | os.PathLike[str]


@dataclass
class Results:
    """Each of `rows` is one entrant on one case and one backend."""

    suite: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    backends: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    tests: dict[str, Any] | None = None
    folder: Path | None = field(default=None, compare=False)

    def save(self) -> None:
        if self.folder is None:
            return
        record = {"format_version": FORMAT_VERSION, **asdict(self)}
        del record["folder"]
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{FILE_NAME}.part"
        draft.write_text(json.dumps(record, indent=1, allow_nan=False), encoding="utf-8")
        draft.replace(self.folder / FILE_NAME)

    def to_frame(self) -> Any:
        """The rows as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def distinct(self, column: str) -> list[Any]:
        return list(dict.fromkeys(row[column] for row in self.rows))

    def where(self, **values: Any) -> list[dict[str, Any]]:
        return [row for row in self.rows if values.items() <= row.items()]


def load(path: Location) -> Results:
    """Read a run from its folder, or from its JSON file."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
        version = record.pop("format_version")
        if version == FORMAT_VERSION:
            return Results(**record, folder=file.parent)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not a result of linreg-bench") from error
    raise ValueError(f"{file} has format version {version}; this release reads {FORMAT_VERSION}")


def begin(
    suite: str, settings: dict[str, Any], out: Location | None, *, resume: bool, overwrite: bool
) -> Results:
    """A new record, or the one in `out` that is to be resumed."""
    settings = json.loads(json.dumps(settings, default=lambda scalar: scalar.item()))
    folder = None if out is None else Path(out)
    if folder is None or overwrite or not (folder / FILE_NAME).exists():
        return Results(suite, settings, _environment(), folder=folder)
    if not resume:
        raise FileExistsError(
            f"{folder} already holds results; resume them, overwrite them, or name another folder"
        )
    earlier = load(folder)
    then, now = {"suite": earlier.suite, **earlier.settings}, {"suite": suite, **settings}
    changed = sorted(name for name in then | now if then.get(name) != now.get(name))
    if changed:
        raise ValueError(f"cannot resume {folder}: it was run with other {', '.join(changed)}")
    return earlier


def _environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    pools = threadpoolctl.threadpool_info()
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "system": platform.platform(),
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "threads": {
            **{pool["internal_api"]: pool["num_threads"] for pool in pools},
            **{name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ},
        },
        "versions": versions,
    }


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

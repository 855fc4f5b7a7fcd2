"""Execution of long loops: joblib workers and progress bars."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend
from tqdm.auto import tqdm


def run_tasks[T](tasks: Sequence[Callable[[], T]], n_jobs: int | None) -> Iterator[T]:
    """Return an iterator over the results of `tasks`, in order, computed on `n_jobs` joblib workers.

    A task must contain its arrays, as a `functools.partial` does. Arguments would be scattered to dask's workers and
    lost if one of them fails, whereas the scheduler keeps a task and runs it again.
    """
    return_as = "generator" if get_active_backend()[0].supports_return_generator else "list"
    return iter(Parallel(n_jobs if len(tasks) > 1 else 1, return_as=return_as)(delayed(task)() for task in tasks))


def show_progress[T](items: Iterable[T], title: str, total: int, unit: str, *, enabled: bool) -> Iterable[T]:
    """Return `items` with a progress bar, which appears in a terminal or a notebook unless `TQDM_DISABLE` is set."""
    # tqdm reads the variable only as the default of `disable`, but `disable=None` is needed to keep bars out of logs.
    if not enabled or os.environ.get("TQDM_DISABLE", "").lower() not in {"", "0", "false"}:
        return items
    return tqdm(items, title, total, leave=False, unit=unit, disable=False if "ipykernel" in sys.modules else None)

"""Argument validation that the public functions have in common. This module does not import torch."""

import math
import re
import sys
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import proclimits
import psutil

type Seed = int | np.random.Generator | np.random.SeedSequence | None


def format_values(items: Iterable[Any], limit: int = 8) -> str:
    """Return the first `limit` items, quoted and comma-separated, or `"none"` if `items` is empty."""
    quoted = [repr(str(item)) for item in islice(items, limit + 1)]
    return ", ".join(quoted[:limit]) + (", …" if len(quoted) > limit else "") or "none"


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _create_type_error(name: str, expected: str, value: Any) -> TypeError:
    return TypeError(f"`{name}` must be {expected}, not {value!r} of type {type(value).__name__}.")


def require_count(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> None:
    """Raise `TypeError` unless `value` is an integer, and `ValueError` unless it is in [`minimum`, `maximum`]."""
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,.0f}"
    if not _is_integer(value):
        raise _create_type_error(name, f"an integer {bounds}", value)
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"`{name}` must be an integer {bounds}, not {value!r}.")


def require_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> None:
    """Raise `TypeError` unless `value` is a real number, and `ValueError` unless it is finite and within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _create_type_error(name, "a finite number", value)
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number, not {value!r}.")
    if not minimum <= float(value) <= maximum:
        bounds = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise ValueError(f"`{name}` must be {bounds}, not {value!r}.")


def require_positive(name: str, value: Any, maximum: float = math.inf) -> None:
    """Raise `TypeError` unless `value` is a real number, and `ValueError` unless it is finite and in (0, `maximum`]."""
    require_number(name, value)
    if not 0 < value <= maximum:
        upper_bound = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise ValueError(f"`{name}` must be above 0{upper_bound}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise unless `value` is in `choices`: `TypeError` if no choice has its type, and `ValueError` otherwise."""
    if (np.isscalar(value) or value is None) and value in choices:
        return
    expected = f"one of {', '.join(map(repr, choices))}"
    if not isinstance(value, tuple(map(type, choices))):
        raise _create_type_error(name, expected, value)
    raise ValueError(f"`{name}` must be {expected}, not {value!r}.")


def get_available_memory() -> int:
    """Return the bytes that this process can allocate within the host's memory, its cgroup and its resource limits."""
    available = [psutil.virtual_memory().available]
    if (budget := proclimits.get_memory_budget()) is not None:
        available.append(budget.available)
    if sys.platform == "linux":
        # Schedulers such as Grid Engine limit a job with `ulimit -v` or `ulimit -d` instead of a cgroup.
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                available.append(max(soft_limit - used_bytes, 0))
    return min(available)


def require_memory(subject: str, required_bytes: float, advice: str) -> None:
    """Raise `ValueError` if `required_bytes` exceeds the available memory. The message names `subject` and `advice`."""
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise ValueError(
            f"{subject} would take {required_bytes / 1e9:,.1f} GB of memory, and {available_bytes / 1e9:.1f} GB are "
            f"free. {advice}"
        )


def require_device(device: Any) -> None:
    """Raise unless `device` is `"auto"` or a CPU or CUDA device, as a string or a `torch.device`."""
    if re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
        return
    expected = "'auto', 'cpu', 'cuda' or 'cuda:N'"
    if not isinstance(device, str):
        raise _create_type_error("device", expected, device)
    raise ValueError(f"`device` must be {expected}, not {device!r}.")


def require_jobs(n_jobs: Any) -> None:
    """Raise `TypeError` unless `n_jobs` is an integer or `None`, and `ValueError` if it is 0."""
    expected = "a number of workers, -1 for one per core, or None"
    if n_jobs is not None and not _is_integer(n_jobs):
        raise _create_type_error("n_jobs", expected, n_jobs)
    if n_jobs == 0:
        raise ValueError(f"`n_jobs` must be {expected}, not {n_jobs!r}.")


def create_rng(rng: Seed) -> np.random.Generator:
    """Return the generator for a public `rng` argument."""
    expected = "an integer of at least 0, a NumPy Generator or None"
    try:
        return np.random.default_rng(rng)
    except TypeError:
        raise _create_type_error("rng", expected, rng) from None
    except ValueError:
        raise ValueError(f"`rng` must be {expected}, not {rng!r}.") from None

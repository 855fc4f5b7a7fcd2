"""Timing, table output and the command line that all benchmarks use."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
import psutil
from threadpoolctl import threadpool_limits


@dataclass
class Timer:
    """The CPU time of a block. `seconds` is NaN until the block exits."""

    seconds: float = float("nan")


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its running descendants, such as the moscot worker."""
    child_times = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + sum(times.user + times.system for times in child_times)


@contextmanager
def measure_cpu_time() -> Iterator[Timer]:
    """Run a block on one thread, and record its CPU time in the yielded `Timer`."""
    timer = Timer()
    with threadpool_limits(1):
        start = _get_cpu_seconds()
        yield timer
        timer.seconds = _get_cpu_seconds() - start


def print_table(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    """Print `table` in Markdown under the heading `title`, with `digits` decimal digits."""
    print(f"\n### {title}\n\n{table.to_markdown(floatfmt=f'.{digits}f')}\n", flush=True)


def run_benchmarks(benchmarks: Mapping[str, Callable[[], None]]) -> None:
    """Run the entries of `benchmarks` that the command line names, or all of them if it names none."""
    names = sys.argv[1:] or list(benchmarks)
    if unknown_names := [name for name in names if name not in benchmarks]:
        sys.exit(f"Unknown benchmarks {unknown_names}; expected any of {list(benchmarks)}.")
    for name in names:
        benchmarks[name]()

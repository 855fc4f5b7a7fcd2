# /// script
# requires-python = ">=3.14"
# dependencies = ["moscot>=0.5.2", "numba>=0.68.1", "scanpy<1.13"]
# ///
"""Solve moscot's temporal problem for each pickled request on stdin, and pickle the plans to stdout.

moscot 0.5.2 imports private modules that scanpy 1.13 removed, so it cannot be installed beside cellsde.
`benchmarks.peers` runs this script with uv, in the environment that the header declares.
"""

import pickle
import sys
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from moscot.problems.time import TemporalProblem


def solve_plans(x: np.ndarray, time: np.ndarray, solver_arguments: dict[str, Any]) -> list[np.ndarray]:
    """Return the transport plan of each interval of `time`, with shape (source cells, target cells)."""
    adata = AnnData(x, pd.DataFrame({"time": time}).rename(index=str))
    problem = TemporalProblem(adata).prepare("time", joint_attr={"attr": "X"}).solve(**solver_arguments)
    return [np.asarray(problem[interval].solution.transport_matrix) for interval in pairwise(np.unique(time).tolist())]


def main() -> None:
    """Report that the imports are complete, then answer requests until stdin is closed."""
    responses = sys.stdout.buffer
    pickle.dump("ready", responses)
    responses.flush()
    while sys.stdin.buffer.peek(1):
        with redirect_stdout(sys.stderr):  # moscot logs to stdout.
            plans = solve_plans(*pickle.load(sys.stdin.buffer))
        pickle.dump(plans, responses)
        responses.flush()


if __name__ == "__main__":
    main()

"""A branching time course whose velocities, fates, growth and drivers are known exactly.

A cell's state is its age and the activities z of three competing lineage programmes. From age
`_COMPETITION_AGE` the activities follow dz = `_FEEDBACK_RATE` z dt + `_DIFFUSION` dW, which amplifies random
differences. At age `_COMMITMENT_AGE` the cell commits to the lineage with the highest activity, whose markers then
rise. The equation is linear, so states and fates need no time stepping.
"""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

from cellsde._checks import Seed, create_rng, require_count, require_memory

_DAYS = np.array([0.0, 1.0, 2.0, 3.0, 5.0, 7.0])
_FATES = ("Blood", "Muscle", "Neuron")
_INITIAL_AGE_RANGE = 2.5
_COMPETITION_AGE, _COMMITMENT_AGE, _MATURITY_AGE = 1.0, 4.5, 9.5
_FEEDBACK_RATE, _DIFFUSION = 0.4, 0.5
_PROGENITOR_GROWTH = 0.3
_FATE_GROWTH = np.array([0.2, 0.1, 0.0])
_SEQUENCING_DEPTH = 3000
_CHUNK_SIZE = 20_000

# One row per column of `_compute_programme_activities`:
# role, fate, gene count, typical relative expression at activity 0, log fold change at activity 1.
_PROGRAMMES = (
    ("stem", None, 30, 1.0, 2.2),
    ("transient", None, 20, 1.0, 1.8),
    ("cycle", None, 15, 2.0, 1.0),
    *(("driver", fate, 6, 4.0, 3.2) for fate in _FATES),
    *(("marker", fate, 25, 0.7, 3.0) for fate in _FATES),
    ("unrelated", None, 142, 6.0, 0.0),
)


def differentiation(n_cells: int = 3000, *, rng: Seed = 0) -> AnnData:
    """Generate a time course of progenitors that commit to one of three fates.

    Cells of mixed ages are sampled on days 0, 1, 2, 3, 5 and 7. Three lineage programmes compete in each progenitor,
    amplifying their own noise, until one dominates. *Driver* genes follow that competition and then fade. *Marker*
    genes rise only once the cell has committed. Blood cells keep dividing, muscle cells slow down and neurons stop.

    Parameters
    ----------
    n_cells
        Number of cells, split evenly over the days.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    `n_cells` × 300 genes, with:

    `.X`
        Sparse UMI counts.
    `.obs["day"]`, `.obs["cell_type"]`
        When the cell was sampled, and `Progenitor`, `Blood`, `Muscle` or `Neuron`.
    `.obs["true_growth"]`
        The true growth rate per day, as `growth_key` takes it.
    `.obsm["true_fates"]`
        The expected fraction of each type among the cell's descendants on day 7.
    `.layers["true_velocity"]`
        Change per day of log1p of the expected counts at the median depth, along the drift.
    `.var["role"]`, `.var["fate"]`
        `driver`, `marker`, `stem`, `transient`, `cycle` or `unrelated`, and the fate of a driver or marker.

    Examples
    --------
    >>> adata = cs.datasets.differentiation(600)
    >>> adata.shape
    (600, 300)
    >>> adata.var.query("role == 'driver' and fate == 'Neuron'").index[:2].tolist()
    ['NeuronDriver1', 'NeuronDriver2']
    """
    require_count("n_cells", n_cells, len(_DAYS))
    require_memory(f"{n_cells:,} cells", 6500.0 * n_cells, "Lower `n_cells`.")
    rng = create_rng(rng)
    var, baseline, loadings = _sample_genes(rng)
    day = _DAYS[np.arange(n_cells) * len(_DAYS) // n_cells]
    snapshot_ages, snapshot_activities = zip(
        *(_sample_snapshot(t, int((day == t).sum()), rng) for t in _DAYS), strict=True
    )
    age, z = np.concatenate(snapshot_ages), np.concatenate(snapshot_activities)

    counts, velocity = [], np.empty((n_cells, len(var)), dtype=np.float32)
    for start in range(0, n_cells, _CHUNK_SIZE):
        rows, dt = slice(start, start + _CHUNK_SIZE), 1e-4
        expected_counts = _compute_expected_counts(age[rows], z[rows], baseline, loadings)
        next_expected_counts = _compute_expected_counts(
            age[rows] + dt, z[rows] * (1 + _FEEDBACK_RATE * dt), baseline, loadings
        )
        velocity[rows] = (np.log1p(next_expected_counts) - np.log1p(expected_counts)) / dt
        depth = rng.lognormal(sigma=0.25, size=(len(expected_counts), 1))
        counts.append(sparse.csr_matrix(rng.poisson(depth * expected_counts).astype(np.float32)))

    cell_type = np.where(age < _COMMITMENT_AGE, 0, 1 + z.argmax(axis=1))
    obs = pd.DataFrame(
        {
            "day": day,
            "cell_type": pd.Categorical.from_codes(cell_type, pd.Index(["Progenitor", *_FATES])),
            "true_growth": _compute_growth_rates(age, z),
        },
        index=[f"cell{i}" for i in range(n_cells)],
    )
    adata = AnnData(sparse.vstack(counts, format="csr"), obs=obs, var=var, layers={"true_velocity": velocity})
    adata.obsm["true_fates"] = pd.DataFrame(
        _compute_true_fates(age, z, _DAYS[-1] - day), index=obs.index, columns=list(_FATES)
    )
    return adata


def _sample_genes(rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return `.var`, the log expression at zero activity with shape (genes,), and loadings (programmes, genes)."""
    roles, fates, sizes, levels, log_fold_changes = zip(*_PROGRAMMES, strict=True)
    programme_index = np.repeat(np.arange(len(sizes)), sizes)
    names = [f"{fate or ''}{role.title()}{i + 1}" for role, fate, size, *_ in _PROGRAMMES for i in range(size)]
    var = pd.DataFrame(
        {"role": np.array(roles)[programme_index], "fate": np.array(fates)[programme_index]}, index=names
    )
    baseline = np.log(levels)[programme_index] + rng.normal(scale=0.4, size=len(var))
    loadings = np.diag(log_fold_changes)[:, programme_index] * rng.uniform(0.8, 1.2, size=len(var))
    return var.astype("category"), baseline, loadings


def _compute_activity_sd(duration: np.ndarray) -> np.ndarray:
    """Return the standard deviation of an activity after `duration` days of competition from a fixed value."""
    return _DIFFUSION * np.sqrt(np.expm1(2 * _FEEDBACK_RATE * duration) / (2 * _FEEDBACK_RATE))


def _sample_snapshot(day: float, n_cells: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return ages of shape (cells,) and activities of shape (cells, fates) on `day`.

    Founders' paths are sampled in proportion to their descendant counts.
    """
    initial_age = rng.uniform(0, _INITIAL_AGE_RANGE, size=10 * n_cells)
    age = initial_age + day
    scale = _compute_activity_sd(age.clip(_COMPETITION_AGE, _COMMITMENT_AGE) - _COMPETITION_AGE) * np.exp(
        _FEEDBACK_RATE * (age - _COMMITMENT_AGE).clip(0)
    )
    z = scale[:, None] * rng.normal(size=(len(age), len(_FATES)))
    descendants = np.take_along_axis(
        _count_descendants(initial_age, age), z.argmax(axis=1, keepdims=True), axis=1
    ).ravel()
    sampled_rows = rng.choice(len(age), size=n_cells, p=descendants / descendants.sum())
    return age[sampled_rows], z[sampled_rows]


def _compute_growth_rates(age: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the growth rate per day, with shape (cells,)."""
    return np.where(age < _COMMITMENT_AGE, _PROGENITOR_GROWTH, _FATE_GROWTH[z.argmax(axis=1)])


def _count_descendants(age: np.ndarray, later_age: np.ndarray) -> np.ndarray:
    """Return the expected descendant count from `age` to `later_age` under each fate, with shape (cells, fates)."""
    committed_days = (later_age - age.clip(_COMMITMENT_AGE)).clip(0)[:, None]
    return np.exp(_PROGENITOR_GROWTH * ((later_age - age)[:, None] - committed_days) + _FATE_GROWTH * committed_days)


def _compute_true_fates(age: np.ndarray, z: np.ndarray, remaining_days: np.ndarray) -> np.ndarray:
    """Return the expected fate fractions of the descendants after `remaining_days`, with shape (cells, fates).

    This is the probability that each activity is the highest at commitment, weighted by its descendant count.
    """
    days_to_commitment = _COMMITMENT_AGE - age.clip(_COMPETITION_AGE, _COMMITMENT_AGE - 1e-12)
    mean = z * (np.exp(_FEEDBACK_RATE * days_to_commitment) / _compute_activity_sd(days_to_commitment))[:, None]
    mean_differences = mean[:, :, None] - mean[:, None, :]
    off_diagonal = ~np.eye(len(_FATES), dtype=bool)
    # Gauss-Hermite quadrature over the noise of each fate's own activity.
    nodes, weights = np.polynomial.hermite_e.hermegauss(16)
    fate_probabilities = sum(
        weight * special.ndtr(mean_differences + node).prod(axis=2, where=off_diagonal)
        for node, weight in zip(nodes, weights, strict=True)
    )
    descendant_counts = fate_probabilities * _count_descendants(age, age + remaining_days)
    return descendant_counts / descendant_counts.sum(axis=1, keepdims=True)


def _compute_programme_activities(age: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the activity of each of `_PROGRAMMES`, from 0 to 1, with shape (cells, programmes)."""
    maturity = np.sin(np.pi / 2 * ((age - _COMMITMENT_AGE) / (_MATURITY_AGE - _COMMITMENT_AGE)).clip(0, 1))[:, None]
    stem = special.expit(2.0 - 0.8 * age)
    transient = np.exp(-(((age - _COMMITMENT_AGE) / 2.5) ** 2))
    cycle = 1 - maturity * (1 - _FATE_GROWTH[z.argmax(axis=1), None] / _PROGENITOR_GROWTH)
    drivers = special.softmax(z, axis=1) * (1 - 0.6 * maturity)
    markers = np.eye(len(_FATES))[z.argmax(axis=1)] * maturity
    return np.column_stack([stem, transient, cycle, drivers, markers, np.zeros_like(age)])


def _compute_expected_counts(age: np.ndarray, z: np.ndarray, baseline: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the expected counts at the median sequencing depth, with shape (cells, genes)."""
    return _SEQUENCING_DEPTH * special.softmax(baseline + _compute_programme_activities(age, z) @ loadings, axis=1)

"""The effect of gene perturbations on fates, from perturbed and control paths with common random numbers.

Removing any highly expressed gene displaces a cell, so effects are also ranked against expression-matched genes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from cellsde._data.genes import GeneDecoder
from cellsde._evaluation.inference import ErrorEstimate, compute_refit_variance
from cellsde._numerics.execution import run_tasks

from .fates import LabeledReference

if TYPE_CHECKING:
    from torch import Tensor

    from cellsde._sde.paths import GrowthMode, Paths
    from cellsde._sde.process import Process

#: A refit simulates one in `MAX_REFIT_STRIDE` paths, or more if that would leave fewer than `MIN_REFIT_PATHS`.
MAX_REFIT_STRIDE, MIN_REFIT_PATHS = 5, 100
#: Matched genes are selected from a panel of about this size, so that the targets of a screen reuse their simulations.
MATCHING_PANEL_SIZE = 200

type ExpressionLevel = Literal["off", "high"] | float
#: Genes that are perturbed together, as pairs of an index into the decoder's genes and a level.
type PerturbationTarget = tuple[tuple[int, ExpressionLevel], ...]


class GenePerturbation(NamedTuple):
    """An affine map of the state that sets some genes to new levels and leaves the other genes unchanged."""

    expression_offset: np.ndarray  #: The new level minus the expression at `center`, shape (genes,).
    center: np.ndarray  #: Shape (dimensions,).
    slopes: np.ndarray  #: Shape (dimensions, genes).
    encoder: np.ndarray  #: Shape (genes, dimensions).

    @classmethod
    def from_target(cls, decoder: GeneDecoder, target: PerturbationTarget) -> Self:
        """Return the perturbation of `target`, whose genes must all be in `decoder.modelled`."""
        genes = np.array([gene for gene, _ in target])
        levels = np.array([_resolve_level(decoder, gene, level) for gene, level in target])
        encoder = decoder.encoder[np.cumsum(decoder.modelled)[genes] - 1]
        return cls(levels - decoder.mean[genes], decoder.centre, decoder.slopes[:, genes], encoder)

    def perturb_states(self, x: np.ndarray) -> np.ndarray:
        """Return `x`, of shape (cells, dimensions), plus the expression change projected onto the basis."""
        return x + (self.expression_offset - (x - self.center) @ self.slopes) @ self.encoder

    def constrain_step(self, previous_x: Tensor, next_x: Tensor) -> Tensor:
        """Return `next_x` without the perturbed genes' contribution to the solver step from `previous_x`."""
        return next_x - (next_x - previous_x) @ next_x.new_tensor(self.slopes) @ next_x.new_tensor(self.encoder)


def _resolve_level(decoder: GeneDecoder, gene: int, level: ExpressionLevel) -> float:
    """Return `level` as a number in the decoder's expression units."""
    if isinstance(level, str):
        return min(0.0, decoder.low[gene]) if level == "off" else decoder.high[gene]
    return level


class PerturbationOutcome(NamedTuple):
    """The fate fractions of the control, and their change under each perturbation."""

    control: np.ndarray  #: Shape (fates,).
    change: np.ndarray  #: Shape (perturbations, fates).
    mc_variance: np.ndarray  #: The Monte Carlo variance of `change`, of the same shape.

    def build_columns(self, refit_error: ErrorEstimate | None) -> dict[str, np.ndarray]:
        """Return the numeric columns of `tl.perturb`, each broadcastable to (perturbations, fates).

        Without `refit_error`, `std_error`, `low` and `high` are NaN: the Monte Carlo error alone would understate them.
        """
        if refit_error is None:
            error = ErrorEstimate(np.nan * self.change, 1)
        else:
            error = ErrorEstimate(self.mc_variance, np.inf).add_independent_error(refit_error)
        low, high = np.clip(error.compute_confidence_interval(self.change), -self.control, 1 - self.control)
        return {
            "control": self.control,
            "perturbed": self.control + self.change,
            "change": self.change,
            "std_error": error.variance**0.5,
            "low": low,
            "high": high,
            "mc_error": self.mc_variance**0.5,
        }


@dataclass(frozen=True)
class PerturbationExperiment:
    """The initial states, seed and endpoint classifier that the control and all perturbations have in common."""

    process: Process
    x: np.ndarray  #: The initial states, shape (paths, dimensions).
    start_times: np.ndarray  #: Shape (paths,).
    reference: LabeledReference
    throughout: bool  #: Whether perturbed genes are held constant at every step, rather than set once.
    seed: int
    device: str

    def simulate_paths(
        self, perturbation: GenePerturbation | None, times: np.ndarray | float, growth_mode: GrowthMode = "weigh"
    ) -> Paths:
        """Return the paths at `times` under `perturbation`, or the control paths for `None`."""
        return self.process.simulate_paths(
            self.x if perturbation is None else perturbation.perturb_states(self.x),
            self.start_times,
            times,
            rng=np.random.default_rng(self.seed),
            growth_mode=growth_mode,
            hook=perturbation.constrain_step if perturbation is not None and self.throughout else None,
            device=self.device,
        )

    def compute_outcome(
        self, perturbations: Sequence[GenePerturbation], n_jobs: int | None = None
    ) -> PerturbationOutcome:
        """Return the change in fate fractions under each perturbation, with the variance of the paired differences."""
        control, control_influence = self._compute_fate_fractions(*self._simulate_fates(None))
        change, mc_variance = np.empty((2, len(perturbations), len(control)))
        tasks = [partial(self._simulate_fates, perturbation) for perturbation in perturbations]
        for row, (fate_codes, weights) in enumerate(run_tasks(tasks, n_jobs)):
            perturbed, influence = self._compute_fate_fractions(fate_codes, weights)
            change[row], mc_variance[row] = perturbed - control, ((influence - control_influence) ** 2).sum(0)
        return PerturbationOutcome(control, change, mc_variance)

    def estimate_refit_variance(
        self,
        perturbations: Sequence[GenePerturbation],
        refits: Sequence[tuple[Process, LabeledReference]],
        n_jobs: int | None,
    ) -> np.ndarray:
        """Return the variance of each change across `refits` minus its Monte Carlo part, (perturbations, fates)."""
        stride = int(np.clip(len(self.x) // MIN_REFIT_PATHS, 1, MAX_REFIT_STRIDE))
        subsampled = replace(self, x=self.x[::stride], start_times=self.start_times[::stride])
        experiments = [
            replace(subsampled, process=process, reference=reference, seed=self.seed + seed_offset)
            for seed_offset, (process, reference) in enumerate(refits, start=1)
        ]
        outcomes = list(run_tasks([partial(each.compute_outcome, perturbations) for each in experiments], n_jobs))
        mc_variance = np.mean([outcome.mc_variance for outcome in outcomes], axis=0)
        return (compute_refit_variance(outcome.change for outcome in outcomes) - mc_variance).clip(min=0)

    def _simulate_fates(self, perturbation: GenePerturbation | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each path's final group code and its normalized growth weight, both of shape (paths,)."""
        paths = self.simulate_paths(perturbation, self.reference.landmarks.time)
        return self.reference.assign_groups(paths.x[0]), paths.weight[0] / paths.weight[0].sum()

    def _compute_fate_fractions(self, fate_codes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the fate fractions, shape (fates,), and each path's delta-method influence on them, (paths, fates)."""
        indicators = self.reference.one_hot[fate_codes]
        fractions = weights @ indicators
        return fractions, weights[:, None] * (indicators - fractions)


def select_matched_targets(
    target: PerturbationTarget, gene_means: np.ndarray, candidate_genes: np.ndarray, max_match_count: int
) -> list[PerturbationTarget]:
    """Return up to `max_match_count` copies of `target`, with each gene replaced by one of similar mean expression."""
    genes, levels = zip(*target, strict=True)
    panel = _select_gene_panel(gene_means, candidate_genes, max(MATCHING_PANEL_SIZE, 2 * max_match_count))
    unused_genes = np.setdiff1d(panel, genes)
    match_count, replacements = min(max_match_count, len(unused_genes) // len(genes)), []
    for gene in genes:
        order = np.argsort(abs(gene_means[unused_genes] - gene_means[gene]), kind="stable")
        nearest_genes = unused_genes[order[:match_count]]
        unused_genes = np.setdiff1d(unused_genes, nearest_genes)
        replacements.append(nearest_genes.tolist())
    return [tuple(zip(matched_genes, levels, strict=True)) for matched_genes in zip(*replacements, strict=True)]


def rank_among_matched_targets(
    change: np.ndarray,
    matched_targets: list[list[PerturbationTarget]],
    experiment: PerturbationExperiment,
    decoder: GeneDecoder,
    n_jobs: int | None,
) -> np.ndarray:
    """Return the rank of each `abs(change)` among the row's `matched_targets`, shape (perturbations, fates).

    Rank 1 is the largest. A target that is matched to several rows is simulated once.
    """
    target_indices = {target: index for index, target in enumerate(dict.fromkeys(chain.from_iterable(matched_targets)))}
    ranks = np.ones(change.shape, dtype=int)
    if target_indices:
        perturbations = [GenePerturbation.from_target(decoder, target) for target in target_indices]
        magnitudes = abs(experiment.compute_outcome(perturbations, n_jobs).change)
        for row, targets in enumerate(matched_targets):
            ranks[row] += (magnitudes[[target_indices[target] for target in targets]] >= abs(change[row])).sum(0)
    return ranks


def _select_gene_panel(gene_means: np.ndarray, candidate_genes: np.ndarray, size: int) -> np.ndarray:
    """Return at most `size` gene indices, evenly spaced in the sum of normalized rank and normalized mean expression.

    Spacing by rank alone would omit the few genes with the highest means.
    """
    if len(candidate_genes) <= size:
        return candidate_genes
    sorted_genes = candidate_genes[np.argsort(gene_means[candidate_genes], kind="stable")]
    mean_offsets = gene_means[sorted_genes] - gene_means[sorted_genes[0]]
    positions = np.linspace(0, 1, len(sorted_genes)) + mean_offsets / (mean_offsets[-1] or 1)
    return sorted_genes[np.searchsorted(positions, np.linspace(0, positions[-1], size))]

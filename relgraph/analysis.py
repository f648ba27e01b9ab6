"""Tables and figures from the results of runs; see `docs/analysis.md`."""

from relgraph.report.agreement import epoch_correlations, sample_agreement, task_correlations
from relgraph.report.answers import comparison_table, pairs_table
from relgraph.report.effects import controls_table, effects_table
from relgraph.report.family_ranking import family_table
from relgraph.report.gains import crossings_table, pareto_table, scaling_table
from relgraph.report.output.writing import write_report
from relgraph.report.plots.comparisons import plot_budgets, plot_controls, plot_distributions
from relgraph.report.plots.correlations import (
    plot_epoch_correlations,
    plot_sample_agreement,
    plot_task_correlations,
)
from relgraph.report.plots.learning import plot_learning_curves
from relgraph.report.plots.ranking import plot_comparison, plot_tuning, plot_tuning_progress
from relgraph.report.plots.scaling import plot_pareto, plot_scaling
from relgraph.report.plots.structure import plot_best_graphs, plot_measures, plot_sweet_spot
from relgraph.report.rankings import graph_table, seeds_table, summary_table
from relgraph.report.results import Results, read_results
from relgraph.report.stats.scaling_law import ScalingLaw, scaling_law

__all__ = [
    "Results",
    "ScalingLaw",
    "comparison_table",
    "controls_table",
    "crossings_table",
    "effects_table",
    "epoch_correlations",
    "family_table",
    "graph_table",
    "pairs_table",
    "pareto_table",
    "plot_best_graphs",
    "plot_budgets",
    "plot_comparison",
    "plot_controls",
    "plot_distributions",
    "plot_epoch_correlations",
    "plot_learning_curves",
    "plot_measures",
    "plot_pareto",
    "plot_sample_agreement",
    "plot_scaling",
    "plot_sweet_spot",
    "plot_task_correlations",
    "plot_tuning",
    "plot_tuning_progress",
    "read_results",
    "sample_agreement",
    "scaling_law",
    "scaling_table",
    "seeds_table",
    "summary_table",
    "task_correlations",
    "write_report",
]

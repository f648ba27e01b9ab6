"""Tables and figures from the results of runs; see `docs/analysis.md`."""

from relgraph.report.agreement import (
    epoch_correlations,
    plot_epoch_correlations,
    plot_sample_agreement,
    plot_task_correlations,
    sample_agreement,
    task_correlations,
)
from relgraph.report.graph_plots import (
    plot_best_graphs,
    plot_controls,
    plot_distributions,
    plot_learning_curves,
    plot_measures,
    plot_sweet_spot,
)
from relgraph.report.model_plots import (
    plot_budgets,
    plot_comparison,
    plot_pareto,
    plot_scaling,
    plot_tuning,
    plot_tuning_progress,
)
from relgraph.report.power_laws import ScalingLaw, scaling_law
from relgraph.report.results import Results, read_results
from relgraph.report.tables import (
    comparison_table,
    controls_table,
    crossings_table,
    effects_table,
    family_table,
    graph_table,
    pairs_table,
    pareto_table,
    scaling_table,
    seeds_table,
    summary_table,
)
from relgraph.report.writing import write_report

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

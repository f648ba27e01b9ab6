"""Turn runs or a results table into a report: rankings, verdicts, figures and tables."""

import argparse
import textwrap

from relgraph.common.text import aligned


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="an OUT_DIR or a folder in it, a results CSV, or graph2nn's final_results",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the report's folder")
    parser.add_argument(
        "--error",
        default="top1_err",
        metavar="COLUMN",
        help="such as top5_err; by default each problem's own",
    )
    parser.add_argument(
        "--measure",
        action="append",
        default=[],
        metavar="NAME",
        help="a graph measure beside clustering and path_length; may be repeated",
    )
    parser.add_argument(
        "--task",
        action="append",
        default=[],
        metavar="NAME",
        help="only this task; may be repeated",
    )
    parser.add_argument(
        "--tune",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help="keys of a grid, of which each model keeps the values that validate best",
    )
    parser.add_argument(
        "--label",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="rename a task, family, graph or model; may be repeated",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.report import answers, conclusions, gains
    from relgraph.report.caveats import caveats
    from relgraph.report.output.tables import ranking
    from relgraph.report.output.writing import write_report
    from relgraph.report.results import comparisons_of, read_results, tasks_of

    results = read_results(
        *arguments.paths,
        error=arguments.error,
        measures=arguments.measure,
        tasks=arguments.task,
        tune=arguments.tune,
        labels=dict(arguments.label),
    )
    report = write_report(results, arguments.out)
    for sentence in conclusions.conclusion(results):
        print(_wrapped(sentence, ""))
    for comparison in comparisons_of(results):
        has_rivals = (comparison.models["role"] == "structure").any()
        if len(comparison.tasks) > 1 or len(comparison.trials) or has_rivals:
            print(f"\n{comparison.name}")
            for table in ranking(comparison):
                print(
                    textwrap.indent(aligned([table.header, *table.rows], table.text_columns), "  ")
                )
            for sentence in (*answers.findings(comparison), *answers.doubts(comparison)):
                print(_wrapped(sentence, "  "))
    for scaling in gains.with_curves(results):
        print(f"\n{scaling.name}")
        for sentence in (*gains.crossed(scaling), *gains.limits(scaling)):
            print(_wrapped(sentence, "  "))
    for task in tasks_of(results):
        print(f"\n{task.name}")
        for sentence in (conclusions.verdict(task), *caveats(task)):
            print(_wrapped(sentence, "  "))
    print(f"\nthe report is {report}")


def _wrapped(text: str, indent: str) -> str:
    return textwrap.indent(textwrap.fill(text, 96, break_on_hyphens=False), indent)

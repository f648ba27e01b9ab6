"""Turn runs or a results table into a report: verdicts, sweet spots, figures and tables."""

import argparse
import textwrap


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="an OUT_DIR or a folder in it, a results CSV, or graph2nn's final_results",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the report's folder")
    parser.add_argument(
        "--error", default="top1_err", metavar="COLUMN", help="such as top5_err or val_top1_err"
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
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.report import conclusions
    from relgraph.report.caveats import caveats
    from relgraph.report.output.writing import write_report
    from relgraph.report.results import read_results, tasks_of

    results = read_results(
        *arguments.paths, error=arguments.error, measures=arguments.measure, tasks=arguments.task
    )
    report = write_report(results, arguments.out)
    for sentence in (conclusions.headline(results), *conclusions.family_conclusions(results)):
        print(_wrapped(sentence, ""))
    for task in tasks_of(results):
        print(f"\n{task.name}")
        for sentence in (conclusions.verdict(task), *caveats(task)):
            print(_wrapped(sentence, "  "))
    print(f"\nthe report is {report}")


def _wrapped(text: str, indent: str) -> str:
    return textwrap.indent(textwrap.fill(text, 96, break_on_hyphens=False), indent)

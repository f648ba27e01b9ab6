"""The public API's docstrings are complete, and their examples run."""

import doctest
import inspect
import re

import pytest

import relgraph
from relgraph import analysis

PUBLIC = {name: getattr(module, name) for module in (relgraph, analysis) for name in module.__all__}
FUNCTIONS = {name: thing for name, thing in PUBLIC.items() if inspect.isfunction(thing)}
MAIN = "load_config fit train sweep load_run count match wire read_results write_report"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_each_argument_and_what_it_returns(name):
    text, signature = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name])
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"(?m)^    \**(\w+):", arguments) == list(signature.parameters)
    assert ("Returns:" in text) == (signature.return_annotation is not None)
    assert ">>>" in text or name not in MAIN.split()


@pytest.mark.usefixtures("registry", "in_process")
@pytest.mark.parametrize(
    "name", [n for n, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")]
)
def test_an_example_gives_what_it_shows(name):
    names = {"relgraph": relgraph, "analysis": analysis}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0

"""Figures as the bytes of their files."""

import io
import logging
import warnings
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

log = logging.getLogger(__name__)

DPI = 200


class Image(NamedTuple):
    name: str
    """Of its files."""
    caption: str
    png: bytes
    pdf: bytes
    inches: float


def rendered(figure: Figure, name: str, caption: str) -> Image:
    png, pdf = io.BytesIO(), io.BytesIO()
    # Journals refuse the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        figure.savefig(png, format="png", dpi=DPI)
        figure.set_layout_engine("none")  # It is laid out now, which is half of the work.
        figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    if any("missing from" in str(warning.message) for warning in heard):
        log.warning("the figures' font lacks some letters; set font.family in a matplotlibrc")
    return Image(name, caption, png.getvalue(), pdf.getvalue(), figure.get_figwidth())

"""A matplotlib figure that needs no pyplot. Import this only to draw: matplotlib loads slowly."""

import io

from matplotlib.figure import Figure


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show it without `%matplotlib inline`."""
        stream = io.BytesIO()
        self.savefig(stream, format="png", dpi=90)
        return stream.getvalue()

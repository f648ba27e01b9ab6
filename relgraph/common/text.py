"""Words and tables for a terminal."""

import re
from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """A plain table. The first `left` columns are flush left, the rest flush right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain_name(text: str) -> str:
    """CIFAR-10, cifar_10 and Cifar10 are one name."""
    return re.sub(r"[-_\s]", "", text.lower())

"""These functions make wired layers with zero weights from their sizes."""

from torch import nn

from relgraph.nn.wired import WiredConv, WiredLinear


def wired_linear(inputs, outputs, wiring, bias=False, backend="auto"):
    return WiredLinear(nn.Linear(inputs, outputs, bias, device="meta"), wiring, backend)


def wired_conv(inputs, outputs, window, wiring, bias=False, backend="auto"):
    return WiredConv(nn.Conv2d(inputs, outputs, *window, bias=bias, device="meta"), wiring, backend)

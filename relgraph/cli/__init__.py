"""The command line.

Commands import what they need when they run, and check what they can before they import torch,
which takes seconds. So help and refusals are instant.
"""

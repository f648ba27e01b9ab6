"""This package builds plans as torch modules, and wires and counts any torch module."""

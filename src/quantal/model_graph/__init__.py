"""The format-neutral graph of a model: its nodes, and analyses that hold for every file format."""

from __future__ import annotations

from quantal.model_graph.graph import ModelGraph, Node, TensorType

__all__ = ["ModelGraph", "Node", "TensorType"]

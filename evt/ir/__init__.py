"""The graph. What is named here is public, for those who write an `evt.Pass`."""

from evt.ir import nodes
from evt.ir.graph import Form, Graph
from evt.ir.nodes import Node
from evt.ir.ops import OPS
from evt.ir.target import Target
from evt.ir.text import from_text, to_text

__all__ = ["OPS", "Form", "Graph", "Node", "Target", "from_text", "nodes", "to_text"]

"""Importing this package registers the operators in `torch.ops.quantal`."""

from quantal.integrations.pytorch import fused, operators

__all__ = ["fused", "operators"]

"""Model files: loading them, and saving tensors."""

from __future__ import annotations

from quantal.models.loading import load
from quantal.models.model import Model
from quantal.models.saving import save

__all__ = ["Model", "load", "save"]

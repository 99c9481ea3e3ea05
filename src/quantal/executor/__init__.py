"""Runs and verifies the graphs of TFLite and ONNX models."""

from quantal.executor.session import Session, Trace
from quantal.executor.verification import TensorComparison, VerificationReport

__all__ = ["Session", "TensorComparison", "Trace", "VerificationReport"]

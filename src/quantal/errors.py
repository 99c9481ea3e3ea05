"""The exceptions that Quantal raises."""


class QuantalError(ValueError):
    """An invalid or unsupported argument. The message names the cause and the remedy."""


class OutOfRangeError(QuantalError, IndexError):
    """An index past the end of an axis."""


class OutOfMemoryError(QuantalError, MemoryError):
    """A device has too little memory for an array."""

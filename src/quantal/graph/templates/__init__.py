"""Loop templates: kernels that are not elementwise, with expression graphs for their arithmetic."""

from typing import ClassVar, Protocol


class Template(Protocol):
    """A device-independent description of one kernel."""

    kind: ClassVar[str]  # The module that generates its code, in each back end's `templates` package.

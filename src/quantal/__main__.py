"""`python -m quantal`."""

import sys

from quantal.cli import main

if __name__ == "__main__":
    sys.exit(main())

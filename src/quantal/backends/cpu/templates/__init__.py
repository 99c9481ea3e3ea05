"""CPU code generators, one module for each kind of loop template."""

"""All arithmetic, as expressions over the graph's primitives. It is independent of loops and devices."""

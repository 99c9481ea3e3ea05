"""The typed expression graph that formulas are written in, and that back ends lower."""

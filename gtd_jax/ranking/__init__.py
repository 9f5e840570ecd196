"""How a rule ranks against its rivals, on a standard suite."""

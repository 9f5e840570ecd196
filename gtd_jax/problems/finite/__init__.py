"""Finite MDPs, whose errors are exact."""

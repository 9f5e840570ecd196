"""Agents: the protocol, and acting from action values."""

"""Agents that learn from rollouts of several environments."""

"""Arithmetic that stays accurate in float32."""

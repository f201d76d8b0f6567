"""Gathers primitives and the arithmetic between them into launches, for any platform."""

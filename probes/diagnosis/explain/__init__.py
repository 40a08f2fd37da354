"""Attention maps and influence, for the figures. Nothing here changes a verdict."""

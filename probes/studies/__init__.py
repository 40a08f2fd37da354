"""Whole jobs built on `check`: the survey of modes, the census, the data audit and the A/B."""

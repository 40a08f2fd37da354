"""Judging a step, and explaining a fault: the pairs of examples, the cause and a tried fix."""

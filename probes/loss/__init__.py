"""The loss probe: the gradient that the real loss sends to each token, packed and unpacked. Start at probe.py."""

"""The loss probe: what the real loss teaches each token, packed and unpacked."""

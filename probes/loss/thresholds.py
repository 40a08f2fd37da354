"""The fixed numbers that the loss probe decides with, and why a measured floor cannot take the place of each.

Whether two runs differ at all is decided against the rounding floor, in rerun.py and gap.py. These read the shape of
a gradient, where sound losses vary by far more than rounding, or they hold an error back.
"""

#: A gradient trains a given target if its cosine with that target's cross-entropy gradient is above this. Label
#: smoothing of 0.1 keeps well above it. Another target's direction, in 32 dimensions or more, keeps well under.
ON_TARGET_COSINE = 0.9

#: Two tokens are in one sum if their weights agree to within this share. It holds in any precision, which matters
#: because `capture` reads a loss that cannot be run again to measure a floor.
SAME_WEIGHT = 0.05
#: They are in different sums past this share. The margin keeps a weight that drifts from passing for a step.
OTHER_WEIGHT = 4 * SAME_WEIGHT

#: A token that is already known to differ from unpacked has the same target with another weight, if the two gradients'
#: cosine is above this. It chooses which error is reported, and never whether there is one.
PARALLEL_COSINE = 0.999

#: A target whose cross-entropy gradient is under this share of the example's median is already learnt. Its gradient
#: may round to 0, so it is not reported as untrained.
ALREADY_LEARNT = 1e-3

#: Tokens whose gradient is under this share of the example's median are left out of its weight. The model is sure of
#: them, so their gradient is mostly rounding.
SMALL_GRADIENT = 0.1

#: Ratios that agree to within this share count as one factor, by which an unpacked step is scaled before parameter
#: gradients are compared. Those steps have no hidden states pinned, so the tokens' floor does not bound their noise.
SAME_FACTOR = 0.05

#: A gap in the parameter gradients that nothing explains is an error only past this share, as well as past the floor.
#: A sound backward kernel may round otherwise on another shape, which the floor does not measure. Under it, a warning.
BACKWARD_FAULT = 0.01

"""Loading models, building twins, and running them without changing them."""

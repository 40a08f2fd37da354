"""Where the true examples behind a trainer's rows come from."""

"""From evidence to a verdict, the leaking module, the cause and a tried fix."""

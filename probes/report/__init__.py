"""Records as people read them: terminal, figures, page, summary."""

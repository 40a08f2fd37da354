"""Reading a user's dataset, and turning its rows into tokenized examples."""

"""How a model is trained, judged and used: one script per command."""

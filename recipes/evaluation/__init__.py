"""How a trained model is judged and shown."""

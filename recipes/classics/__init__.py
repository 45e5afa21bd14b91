"""What `baselines` trains and reports: the models that came before the GPT."""

"""All that makes a model fast, for any transformers causal model and on any device. docs/fast-path.md describes it."""

"""Pretraining: text packed into windows, Muon, budgets, and scaling laws."""

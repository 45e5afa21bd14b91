"""Trainers, RL maths and the life of a run."""

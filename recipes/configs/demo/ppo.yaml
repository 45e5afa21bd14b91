max_steps: 20
max_completion_length: 64

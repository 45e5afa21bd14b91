num_train_epochs: 2
learning_rate: 2.0e-4
logging_steps: 2

num_train_epochs: 1
logging_steps: 2

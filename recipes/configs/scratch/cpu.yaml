# Each stage's flags for `inkgpt scratch` on a CPU. To change them, give a copy to --stages.
train_tokenizer:
  vocab_size: 8192
pretrain:
  preset: tiny
  max_tokens: 2.0e+6 # or four passes over the text, if that is sooner
  num_train_epochs: 4
sft:
  num_train_epochs: 3
  learning_rate: 1.0e-3
  logging_steps: 0.05
reward:
  num_train_epochs: 2
  learning_rate: 2.0e-4
  logging_steps: 0.05
ppo:
  max_steps: 20
  learning_rate: 5.0e-5

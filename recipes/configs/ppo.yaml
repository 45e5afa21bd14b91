# inkgpt ppo --config ppo.yaml --dataset_name YOUR_PROMPTS
model_name_or_path: runs/sft
reward_model_name_or_path: runs/reward
output_dir: runs/ppo
num_train_epochs: 1
per_device_train_batch_size: 16
max_completion_length: 64
target_kl: 7.0
use_peft: false
report_to: none

# inkgpt grpo --config grpo.yaml --dataset_name YOUR_QUESTIONS_AND_ANSWERS
model_name_or_path: runs/sft
output_dir: runs/grpo
reward_funcs: [number, format]
reward_weights: [1.0, 0.2]
reward_format: '.+\n#### \S+'
per_device_train_batch_size: 64
num_generations: 8
max_completion_length: 256
use_peft: false
report_to: none

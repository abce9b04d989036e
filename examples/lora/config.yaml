# Teaches a small model to write dates as 1999-03-14. In the folder of the clone, run:
#   refopt lora -c examples/lora/config.yaml
# Press Ctrl-C at any time, and add --resume to go on. The dates were drawn at random.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/lora
adapter_path: out/lora
train: true
num_layers: 8
batch_size: 1
iters: 40
val_batches: 4
steps_per_report: 5
save_every: 20
learning_rate: 1e-4

# mlx_lm.lora takes all of the above too. This part is refopt's own.
optimizer: adamw
optimizer_config:
  adamw:
    bias_correction: true
    max_grad_norm: 1.0

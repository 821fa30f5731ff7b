# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
budget_gib: 10
recommended: vitdet_b
presets:
  vitdet_s: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, reserved_gib: 1.1, relative_cost: 1.0}
  vitdet_b: {micro_batch_size: 3, checkpointing: none, optimizer_state: fp32, reserved_gib: 9.6, relative_cost: 1.0}
  vitdet_l: {micro_batch_size: 1, checkpointing: 6, optimizer_state: fp32, reserved_gib: 9.9, relative_cost: 1.05}
  vitdet_h: {micro_batch_size: 1, checkpointing: 25, optimizer_state: 8bit, reserved_gib: 10.0, relative_cost: 1.16}
  cascade_vitdet_b: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, reserved_gib: 8.1, relative_cost: 1.0}
  cascade_vitdet_l: {micro_batch_size: 1, checkpointing: 10, optimizer_state: fp32, reserved_gib: 9.9, relative_cost: 1.07}
  cascade_vitdet_h: {micro_batch_size: 1, checkpointing: 28, optimizer_state: 8bit, reserved_gib: 9.9, relative_cost: 1.17}
  yolos_tiny: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, reserved_gib: 2.2, relative_cost: 1.0}
  yolos_small: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, reserved_gib: 6.5, relative_cost: 1.0}
  yolos_base: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, reserved_gib: 8.6, relative_cost: 1.0}

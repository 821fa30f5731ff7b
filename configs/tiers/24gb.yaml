# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
budget_gib: 22
recommended: vitdet_l
presets:
  vitdet_s: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, reserved_gib: 1.1, relative_cost: 1.0}
  vitdet_b: {micro_batch_size: 7, checkpointing: none, optimizer_state: fp32, reserved_gib: 19.8, relative_cost: 1.0}
  vitdet_l: {micro_batch_size: 3, checkpointing: none, optimizer_state: fp32, reserved_gib: 21.7, relative_cost: 1.0}
  vitdet_h: {micro_batch_size: 1, checkpointing: none, optimizer_state: fp32, reserved_gib: 20.4, relative_cost: 1.0}
  cascade_vitdet_b: {micro_batch_size: 7, checkpointing: none, optimizer_state: fp32, reserved_gib: 21.9, relative_cost: 1.0}
  cascade_vitdet_l: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, reserved_gib: 17.5, relative_cost: 1.0}
  cascade_vitdet_h: {micro_batch_size: 1, checkpointing: none, optimizer_state: fp32, reserved_gib: 21.2, relative_cost: 1.0}
  yolos_tiny: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, reserved_gib: 2.2, relative_cost: 1.0}
  yolos_small: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, reserved_gib: 6.5, relative_cost: 1.0}
  yolos_base: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, reserved_gib: 14.0, relative_cost: 1.0}

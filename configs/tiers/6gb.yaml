# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
budget_gib: 4.5
recommended: vitdet_b
presets:
  vitdet_s: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 1.2, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 394, million_parameters: 28}
  vitdet_b: {micro_batch_size: 1, checkpointing: 1, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.41, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 5243, million_parameters: 111}
  vitdet_l: {micro_batch_size: 1, checkpointing: 21, optimizer_state: host, offload_gradients: false, reserved_gib: 4.41, host_gib: 2.5, transfer_seconds: 0.48, gflop_per_image: 13348, million_parameters: 331}
  vitdet_h: {micro_batch_size: 1, checkpointing: 32, optimizer_state: host, offload_gradients: true, reserved_gib: 4.39, host_gib: 7.4, transfer_seconds: 4.81, gflop_per_image: 24267, million_parameters: 661}
  cascade_vitdet_b: {micro_batch_size: 1, checkpointing: 6, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.49, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 6445, million_parameters: 141}
  cascade_vitdet_l: {micro_batch_size: 1, checkpointing: 24, optimizer_state: host, offload_gradients: false, reserved_gib: 4.3, host_gib: 2.7, transfer_seconds: 0.53, gflop_per_image: 14492, million_parameters: 361}
  cascade_vitdet_h: {micro_batch_size: 1, checkpointing: 33, optimizer_state: host, offload_gradients: true, reserved_gib: 4.43, host_gib: 7.7, transfer_seconds: 5.03, gflop_per_image: 25259, million_parameters: 691}
  yolos_tiny: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 2.19, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 260, million_parameters: 6}
  yolos_small: {micro_batch_size: 5, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.42, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 1581, million_parameters: 31}
  yolos_base: {micro_batch_size: 1, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.44, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 4173, million_parameters: 128}
  rfdetr_nano: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 2.83, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 291, million_parameters: 30}
  rfdetr_small: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 3.98, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 468, million_parameters: 32}
  rfdetr_medium: {micro_batch_size: 3, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 3.66, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 598, million_parameters: 34}
  rfdetr_large: {micro_batch_size: 3, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.19, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 824, million_parameters: 34}
  rfdetr_seg_nano:
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.04
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing: {}
  rfdetr_seg_small:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.9
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing: {}
  rfdetr_seg_medium:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.87
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing: {}
  rfdetr_seg_large:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.43
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1293
    million_parameters: 36
    timing: {}
  detr_r50: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 3.82, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 535, million_parameters: 42}

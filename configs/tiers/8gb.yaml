# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
budget_gib: 6.0
recommended: vitdet_b
presets:
  vitdet_s: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 1.2, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 394, million_parameters: 28}
  vitdet_b: {micro_batch_size: 1, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.57, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 5201, million_parameters: 111}
  vitdet_l: {micro_batch_size: 1, checkpointing: 14, optimizer_state: host, offload_gradients: false, reserved_gib: 5.81, host_gib: 2.5, transfer_seconds: 0.48, gflop_per_image: 12697, million_parameters: 331}
  vitdet_h: {micro_batch_size: 1, checkpointing: 26, optimizer_state: host, offload_gradients: true, reserved_gib: 5.74, host_gib: 7.4, transfer_seconds: 4.81, gflop_per_image: 23436, million_parameters: 661}
  cascade_vitdet_b: {micro_batch_size: 1, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 5.35, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 5989, million_parameters: 141}
  cascade_vitdet_l: {micro_batch_size: 1, checkpointing: 17, optimizer_state: host, offload_gradients: false, reserved_gib: 5.77, host_gib: 2.7, transfer_seconds: 0.53, gflop_per_image: 13708, million_parameters: 361}
  cascade_vitdet_h: {micro_batch_size: 1, checkpointing: 27, optimizer_state: host, offload_gradients: true, reserved_gib: 5.97, host_gib: 7.7, transfer_seconds: 5.03, gflop_per_image: 24338, million_parameters: 691}
  yolos_tiny: {micro_batch_size: 8, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 2.19, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 260, million_parameters: 6}
  yolos_small: {micro_batch_size: 7, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 5.74, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 1581, million_parameters: 31}
  yolos_base: {micro_batch_size: 2, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 5.87, host_gib: 0.0, transfer_seconds: 0.0, gflop_per_image: 4173, million_parameters: 128}
  rfdetr_nano: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 2.83, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 291, million_parameters: 30}
  rfdetr_small: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 3.98, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 468, million_parameters: 32}
  rfdetr_medium: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 4.72, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 598, million_parameters: 34}
  rfdetr_large: {micro_batch_size: 4, checkpointing: none, optimizer_state: fp32, offload_gradients: false, reserved_gib: 5.25, host_gib: 0.1, transfer_seconds: 0.02, gflop_per_image: 824, million_parameters: 34}
  rfdetr_seg_nano:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.96
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing: {}
  rfdetr_seg_small:
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.91
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing: {}
  rfdetr_seg_medium:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.35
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

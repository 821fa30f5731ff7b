# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 14.0
presets:
  vitdet_s:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 1.18
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 394
    million_parameters: 28
    timing:
      step with masks, linux: [32.4, 15.3, 5.4, 2.6, 20.1]
      validation with masks, linux: [12.4, 4.2, 0.8, 4.1, 9.5]
      step with masks, windows: [36.9, 18.0, 6.0, 2.6, 20.2]
      validation with masks, windows: [12.6, 4.2, 0.8, 4.1, 9.5]
      step, linux: [30.7, 14.0, 4.7, 4.1, 18.0]
      validation, linux: [11.4, 3.7, 0.8, 5.4, 9.3]
      step, windows: [35.3, 16.7, 5.3, 4.1, 18.1]
      validation, windows: [11.6, 3.7, 0.8, 5.4, 9.3]
  vitdet_b:
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 11.81
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5201
    million_parameters: 111
    timing:
      step with masks, linux: [1776.7, 368.0, 21.2, 0.8, 87.8]
      validation with masks, linux: [72.6, 21.6, 0.9, 0.7, 9.6]
      step with masks, windows: [2060.3, 493.2, 22.2, 0.8, 94.5]
      validation with masks, windows: [72.6, 21.6, 0.9, 0.7, 9.6]
      step, linux: [1616.3, 314.6, 15.5, 0.8, 84.6]
      validation, linux: [67.3, 20.0, 0.9, 5.6, 9.3]
      step, windows: [1899.9, 439.8, 16.4, 0.8, 91.3]
      validation, windows: [67.3, 20.0, 0.9, 5.6, 9.3]
  vitdet_l:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 10.86
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 11396
    million_parameters: 331
    timing:
      step with masks, linux: [3486.6, 801.3, 75.6, 1.4, 457.9]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [3859.3, 1133.7, 81.4, 1.4, 500.0]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3325.7, 747.7, 68.9, 1.4, 448.7]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [3698.5, 1080.1, 74.8, 1.4, 490.8]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: 3
    optimizer_state: host
    offload_gradients: false
    reserved_gib: 13.77
    host_gib: 4.9
    transfer_seconds: 0.96
    gflop_per_image: 20373
    million_parameters: 661
    timing:
      step with masks, linux: [5216.6, 1293.0, 491.7, 10.0, 542.4]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [5512.4, 1856.5, 508.3, 10.0, 661.7]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [5082.6, 1235.3, 482.8, 10.0, 518.3]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [5378.3, 1798.8, 499.4, 10.0, 637.5]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.48
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2118.1, 450.5, 22.9, 0.8, 99.1]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2398.9, 576.0, 24.8, 0.8, 112.5]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [1957.6, 397.0, 16.7, 0.8, 92.9]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2238.5, 522.6, 18.6, 0.8, 106.3]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 11.7
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 12185
    million_parameters: 361
    timing:
      step with masks, linux: [3841.2, 899.6, 84.2, 1.4, 517.2]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4199.6, 1230.8, 91.7, 1.4, 570.8]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [3680.0, 845.9, 77.1, 1.4, 505.0]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [4038.4, 1177.1, 84.6, 1.4, 558.6]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: 5
    optimizer_state: host
    offload_gradients: false
    reserved_gib: 13.88
    host_gib: 5.2
    transfer_seconds: 1.01
    gflop_per_image: 21389
    million_parameters: 691
    timing:
      step with masks, linux: [5665.7, 1436.1, 522.9, 10.0, 631.4]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [5961.5, 1999.6, 539.4, 10.0, 750.7]
      validation with masks, windows: [253.3, 84.4, 1.6, 0.7, 14.3]
      step, linux: [5531.7, 1378.5, 514.0, 10.0, 607.3]
      validation, linux: [247.9, 82.8, 1.5, 5.6, 14.1]
      step, windows: [5827.5, 1941.9, 530.6, 10.0, 726.5]
      validation, windows: [247.9, 82.8, 1.5, 5.6, 14.1]
  yolos_tiny:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 2.13
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 260
    million_parameters: 6
    timing:
      step, linux: [39.9, 21.3, 3.2, 2.4, 8.4]
      validation, linux: [2.2, 0.9, 0.3, 0.0, 6.7]
      step, windows: [53.9, 21.3, 3.2, 2.4, 8.4]
      validation, windows: [3.1, 0.9, 0.3, 0.0, 6.7]
  yolos_small:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 6.55
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 1581
    million_parameters: 31
    timing:
      step, linux: [277.2, 94.6, 4.1, 2.5, 20.6]
      validation, linux: [19.9, 5.4, 0.5, 0.0, 6.7]
      step, windows: [379.0, 94.6, 4.1, 2.5, 20.6]
      validation, windows: [27.6, 5.4, 0.5, 0.0, 6.7]
  yolos_base:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.95
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 4173
    million_parameters: 128
    timing:
      step, linux: [755.1, 205.8, 5.3, 2.5, 28.5]
      validation, linux: [49.4, 11.3, 0.5, 0.0, 6.7]
      step, windows: [957.4, 205.8, 5.3, 2.5, 28.5]
      validation, windows: [64.4, 11.3, 0.5, 0.0, 6.7]
  rfdetr_nano:
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.02
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 291
    million_parameters: 30
    timing:
      step, linux: [180.8, 184.4, 6.2, 8.9, 47.2]
      validation, linux: [2.0, 1.4, 0.5, 0.0, 8.1]
      step, windows: [195.7, 184.4, 6.2, 8.9, 47.2]
      validation, windows: [2.2, 1.4, 0.5, 0.0, 8.1]
  rfdetr_small:
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.07
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 468
    million_parameters: 32
    timing:
      step, linux: [293.4, 274.1, 7.3, 10.7, 52.7]
      validation, linux: [3.1, 2.4, 0.5, 0.0, 8.3]
      step, windows: [325.2, 274.1, 7.3, 10.7, 52.7]
      validation, windows: [3.5, 2.4, 0.5, 0.0, 8.3]
  rfdetr_medium:
    micro_batch_size: 14
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.81
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 598
    million_parameters: 34
    timing:
      step, linux: [379.9, 345.6, 13.3, 15.7, 95.8]
      validation, linux: [4.1, 3.0, 0.6, 0.0, 8.6]
      step, windows: [425.2, 345.6, 13.3, 15.7, 95.8]
      validation, windows: [4.7, 3.0, 0.6, 0.0, 8.6]
  rfdetr_large:
    micro_batch_size: 11
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.0
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 824
    million_parameters: 34
    timing:
      step, linux: [511.0, 411.3, 14.1, 15.7, 95.5]
      validation, linux: [6.1, 4.3, 0.7, 0.0, 8.6]
      step, windows: [593.3, 411.3, 14.1, 15.7, 95.5]
      validation, windows: [7.1, 4.3, 0.7, 0.0, 8.6]
  rfdetr_seg_nano:
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 10.9
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing:
      step with masks, linux: [188.6, 194.8, 9.0, 5.2, 60.0]
      validation with masks, linux: [3.1, 2.0, 0.6, 0.0, 8.9]
      step with masks, windows: [206.7, 194.8, 9.0, 5.2, 60.0]
      validation with masks, windows: [3.5, 2.0, 0.6, 0.0, 8.9]
  rfdetr_seg_small:
    micro_batch_size: 12
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.21
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing:
      step with masks, linux: [246.0, 261.3, 16.8, 7.7, 107.9]
      validation with masks, linux: [4.1, 3.0, 0.6, 0.0, 8.9]
      step with masks, windows: [266.4, 261.3, 16.8, 7.7, 107.9]
      validation with masks, windows: [4.5, 3.0, 0.6, 0.0, 8.9]
  rfdetr_seg_medium:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.04
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing:
      step with masks, linux: [416.7, 450.4, 19.2, 12.0, 122.7]
      validation with masks, linux: [5.9, 4.2, 0.7, 0.0, 9.3]
      step with masks, windows: [451.6, 450.4, 19.2, 12.0, 122.7]
      validation with masks, windows: [6.5, 4.2, 0.7, 0.0, 9.3]
  rfdetr_seg_large:
    micro_batch_size: 7
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 13.74
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1293
    million_parameters: 36
    timing:
      step with masks, linux: [517.4, 536.3, 27.4, 15.5, 174.7]
      validation with masks, linux: [7.3, 5.5, 0.7, 0.0, 9.3]
      step with masks, windows: [574.3, 536.3, 27.4, 15.5, 174.7]
      validation with masks, windows: [8.1, 5.5, 0.7, 0.0, 9.3]
  detr_r50:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.83
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 535
    million_parameters: 42
    timing:
      step, linux: [114.5, 91.4, 6.7, 2.6, 39.1]
      validation, linux: [7.2, 9.3, 0.9, 0.0, 9.8]
      step, windows: [117.8, 91.4, 6.7, 2.5, 39.1]
      validation, windows: [7.4, 9.3, 0.9, 0.0, 9.8]

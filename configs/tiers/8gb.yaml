# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 6.0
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
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.49
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5201
    million_parameters: 111
    timing:
      step with masks, linux: [1824.2, 420.6, 59.0, 1.4, 339.8]
      validation with masks, linux: [72.6, 21.6, 0.9, 0.7, 9.6]
      step with masks, windows: [2107.8, 545.8, 59.9, 1.4, 346.5]
      validation with masks, windows: [72.6, 21.6, 0.9, 0.7, 9.6]
      step, linux: [1663.8, 367.2, 53.2, 1.4, 336.6]
      validation, linux: [67.3, 20.0, 0.9, 5.6, 9.3]
      step, windows: [1947.4, 492.4, 54.1, 1.4, 343.3]
      validation, windows: [67.3, 20.0, 0.9, 5.6, 9.3]
  vitdet_l:
    micro_batch_size: 1
    checkpointing: 6
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.93
    host_gib: 3.7
    transfer_seconds: 2.4
    gflop_per_image: 11973
    million_parameters: 331
    timing:
      step with masks, linux: [3726.8, 814.3, 403.9, 10.0, 604.5]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [4099.5, 1146.7, 409.7, 10.0, 646.7]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3565.9, 760.8, 397.2, 10.0, 595.3]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [3938.7, 1093.2, 403.1, 10.0, 637.4]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: 26
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.76
    host_gib: 7.4
    transfer_seconds: 4.81
    gflop_per_image: 23436
    million_parameters: 661
    timing:
      step with masks, linux: [6068.5, 1519.6, 741.9, 10.0, 743.5]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [6364.3, 2083.0, 758.5, 10.0, 862.7]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [5934.5, 1461.9, 733.1, 10.0, 719.3]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [6230.3, 2025.3, 749.6, 10.0, 838.5]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.33
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2167.3, 517.3, 68.2, 1.4, 403.8]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2448.1, 642.8, 70.1, 1.4, 417.2]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [2006.8, 463.9, 62.0, 1.4, 397.6]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2287.7, 589.4, 63.9, 1.4, 411.0]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 1
    checkpointing: 9
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.81
    host_gib: 4.0
    transfer_seconds: 2.63
    gflop_per_image: 12983
    million_parameters: 361
    timing:
      step with masks, linux: [4190.0, 958.3, 444.7, 10.0, 696.0]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4548.4, 1289.4, 452.1, 10.0, 749.5]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [4028.8, 904.6, 437.6, 10.0, 683.7]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [4387.2, 1235.7, 445.1, 10.0, 737.3]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: 27
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.9
    host_gib: 7.7
    transfer_seconds: 5.03
    gflop_per_image: 24338
    million_parameters: 691
    timing:
      step with masks, linux: [6455.8, 1614.0, 781.8, 10.0, 827.9]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [6751.6, 2177.5, 798.4, 10.0, 947.1]
      validation with masks, windows: [253.3, 84.4, 1.6, 0.7, 14.3]
      step, linux: [6321.8, 1556.3, 772.9, 10.0, 803.7]
      validation, linux: [247.9, 82.8, 1.5, 5.6, 14.1]
      step, windows: [6617.6, 2119.8, 789.5, 10.0, 923.0]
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
    micro_batch_size: 7
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.76
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 1581
    million_parameters: 31
    timing:
      step, linux: [277.6, 96.2, 6.5, 5.4, 38.6]
      validation, linux: [19.9, 5.4, 0.5, 0.0, 6.7]
      step, windows: [379.4, 96.2, 6.5, 5.4, 38.6]
      validation, windows: [27.6, 5.4, 0.5, 0.0, 6.7]
  yolos_base:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.74
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 4173
    million_parameters: 128
    timing:
      step, linux: [818.9, 295.7, 16.2, 10.2, 105.5]
      validation, linux: [49.4, 11.3, 0.5, 0.0, 6.7]
      step, windows: [1021.1, 295.7, 16.2, 10.2, 105.5]
      validation, windows: [64.4, 11.3, 0.5, 0.0, 6.7]
  rfdetr_nano:
    micro_batch_size: 10
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.95
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 291
    million_parameters: 30
    timing:
      step, linux: [182.9, 185.9, 10.6, 12.1, 79.4]
      validation, linux: [2.0, 1.4, 0.5, 0.0, 8.1]
      step, windows: [197.8, 185.9, 10.6, 12.1, 79.4]
      validation, windows: [2.2, 1.4, 0.5, 0.0, 8.1]
  rfdetr_small:
    micro_batch_size: 6
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.43
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 468
    million_parameters: 32
    timing:
      step, linux: [299.9, 278.5, 16.8, 17.3, 122.0]
      validation, linux: [3.1, 2.4, 0.5, 0.0, 8.3]
      step, windows: [331.7, 278.5, 16.8, 17.3, 122.0]
      validation, windows: [3.5, 2.4, 0.5, 0.0, 8.3]
  rfdetr_medium:
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.51
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 598
    million_parameters: 34
    timing:
      step, linux: [384.6, 351.4, 23.5, 22.4, 169.9]
      validation, linux: [4.1, 3.0, 0.6, 0.0, 8.6]
      step, windows: [429.9, 351.4, 23.5, 22.4, 169.9]
      validation, windows: [4.7, 3.0, 0.6, 0.0, 8.6]
  rfdetr_large:
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.25
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 824
    million_parameters: 34
    timing:
      step, linux: [517.6, 418.7, 24.2, 22.6, 169.8]
      validation, linux: [6.1, 4.3, 0.7, 0.0, 8.6]
      step, windows: [599.9, 418.7, 24.2, 22.6, 169.8]
      validation, windows: [7.1, 4.3, 0.7, 0.0, 8.6]
  rfdetr_seg_nano:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.97
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing:
      step with masks, linux: [190.2, 197.2, 15.6, 6.8, 107.5]
      validation with masks, linux: [3.1, 2.0, 0.6, 0.0, 8.9]
      step with masks, windows: [208.4, 197.2, 15.6, 6.8, 107.5]
      validation with masks, windows: [3.5, 2.0, 0.6, 0.0, 8.9]
  rfdetr_seg_small:
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.9
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing:
      step with masks, linux: [252.3, 265.9, 30.0, 17.4, 202.9]
      validation with masks, linux: [4.1, 3.0, 0.6, 0.0, 8.9]
      step with masks, windows: [272.7, 265.9, 30.0, 17.4, 202.9]
      validation with masks, windows: [4.5, 3.0, 0.6, 0.0, 8.9]
  rfdetr_seg_medium:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.36
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing:
      step with masks, linux: [427.7, 458.9, 48.1, 30.4, 330.2]
      validation with masks, linux: [5.9, 4.2, 0.7, 0.0, 9.3]
      step with masks, windows: [462.6, 458.9, 48.1, 30.4, 330.2]
      validation with masks, windows: [6.5, 4.2, 0.7, 0.0, 9.3]
  rfdetr_seg_large:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.44
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1293
    million_parameters: 36
    timing:
      step with masks, linux: [538.6, 551.3, 63.6, 38.3, 433.8]
      validation with masks, linux: [7.3, 5.5, 0.7, 0.0, 9.3]
      step with masks, windows: [595.6, 551.3, 63.6, 38.3, 433.8]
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

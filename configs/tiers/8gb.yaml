# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 6.0
presets:
  vitdet_s:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 1.16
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
    reserved_gib: 4.46
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5201
    million_parameters: 111
    timing:
      step with masks, linux: [1730.5, 387.7, 59.1, 3.1, 341.1]
      validation with masks, linux: [72.6, 21.6, 0.9, 0.7, 9.6]
      step with masks, windows: [2014.1, 512.9, 60.1, 3.1, 347.8]
      validation with masks, windows: [72.6, 21.6, 0.9, 0.7, 9.6]
      step, linux: [1570.1, 334.3, 53.4, 2.9, 337.7]
      validation, linux: [67.3, 20.0, 0.9, 5.6, 9.3]
      step, windows: [1853.7, 459.5, 54.3, 2.9, 344.4]
      validation, windows: [67.3, 20.0, 0.9, 5.6, 9.3]
  vitdet_l:
    micro_batch_size: 1
    checkpointing: 6
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.94
    host_gib: 3.7
    transfer_seconds: 2.4
    gflop_per_image: 11973
    million_parameters: 331
    timing:
      step with masks, linux: [3633.1, 781.5, 404.1, 11.7, 605.8]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [4005.8, 1113.9, 409.9, 11.7, 648.0]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3472.2, 727.9, 397.4, 11.0, 596.1]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [3845.0, 1060.3, 403.2, 11.0, 638.3]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: 25
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.9
    host_gib: 7.4
    transfer_seconds: 4.81
    gflop_per_image: 23322
    million_parameters: 661
    timing:
      step with masks, linux: [5935.9, 1463.6, 741.2, 11.7, 738.1]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [6231.6, 2027.1, 757.7, 11.7, 857.4]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [5895.5, 1438.8, 732.1, 10.0, 712.7]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [6191.3, 2002.3, 748.7, 10.0, 831.9]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 5.3
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2073.5, 484.5, 68.4, 3.1, 405.1]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2354.4, 610.0, 70.3, 3.1, 418.5]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [1913.1, 431.0, 62.2, 2.7, 398.6]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2193.9, 556.6, 64.0, 2.7, 412.0]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 1
    checkpointing: 8
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.98
    host_gib: 4.0
    transfer_seconds: 2.63
    gflop_per_image: 12909
    million_parameters: 361
    timing:
      step with masks, linux: [4070.4, 907.3, 444.0, 11.7, 690.7]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4428.8, 1238.5, 451.4, 11.7, 744.2]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [3909.2, 853.6, 436.8, 10.8, 677.8]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [4267.6, 1184.8, 444.2, 10.8, 731.3]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: 27
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 5.91
    host_gib: 7.7
    transfer_seconds: 5.03
    gflop_per_image: 24338
    million_parameters: 691
    timing:
      step with masks, linux: [6362.1, 1581.1, 782.0, 11.7, 829.2]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [6657.9, 2144.6, 798.5, 11.7, 948.4]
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
    reserved_gib: 2.19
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
    reserved_gib: 5.74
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
    reserved_gib: 5.87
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
    reserved_gib: 5.94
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
    reserved_gib: 5.42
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
    reserved_gib: 5.49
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
    reserved_gib: 5.23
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
    reserved_gib: 5.96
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
    reserved_gib: 5.91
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
    reserved_gib: 5.35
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
    reserved_gib: 4.43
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
    reserved_gib: 3.82
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 535
    million_parameters: 42
    timing:
      step, linux: [114.5, 91.4, 6.7, 2.6, 39.1]
      validation, linux: [7.2, 9.3, 0.9, 0.0, 9.8]
      step, windows: [117.8, 91.4, 6.7, 2.5, 39.1]
      validation, windows: [7.4, 9.3, 0.9, 0.0, 9.8]

# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 10.0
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
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.36
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5201
    million_parameters: 111
    timing:
      step with masks, linux: [1827.8, 374.2, 27.9, 1.0, 132.2]
      validation with masks, linux: [72.6, 21.6, 0.9, 0.7, 9.6]
      step with masks, windows: [2111.4, 499.4, 28.8, 1.0, 138.9]
      validation with masks, windows: [72.6, 21.6, 0.9, 0.7, 9.6]
      step, linux: [1667.4, 320.8, 22.2, 1.0, 129.0]
      validation, linux: [67.3, 20.0, 0.9, 5.6, 9.3]
      step, windows: [1951.0, 446.0, 23.1, 1.0, 135.7]
      validation, windows: [67.3, 20.0, 0.9, 5.6, 9.3]
  vitdet_l:
    micro_batch_size: 1
    checkpointing: 5
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.82
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 11765
    million_parameters: 331
    timing:
      step with masks, linux: [3631.5, 892.7, 81.1, 10.0, 497.9]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [4004.2, 1225.1, 87.0, 10.0, 540.1]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3470.6, 839.1, 74.5, 10.0, 488.7]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [3843.4, 1171.5, 80.3, 10.0, 530.8]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: 8
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 9.97
    host_gib: 7.4
    transfer_seconds: 4.81
    gflop_per_image: 21091
    million_parameters: 661
    timing:
      step with masks, linux: [5496.0, 1226.4, 729.8, 10.0, 656.3]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [5791.8, 1789.9, 746.4, 10.0, 775.6]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [5362.0, 1168.7, 721.0, 10.0, 632.2]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [5657.8, 1732.2, 737.5, 10.0, 751.4]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 8.06
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2172.4, 469.2, 37.8, 1.0, 199.0]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2453.2, 594.7, 39.6, 1.0, 212.3]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [2012.0, 415.8, 31.6, 1.0, 192.7]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2292.8, 541.3, 33.4, 1.0, 206.1]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: host
    offload_gradients: false
    reserved_gib: 9.0
    host_gib: 2.7
    transfer_seconds: 0.53
    gflop_per_image: 12185
    million_parameters: 361
    timing:
      step with masks, linux: [3841.2, 899.6, 308.4, 1.4, 553.8]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4199.6, 1230.8, 315.8, 1.4, 607.4]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [3680.0, 845.9, 301.3, 1.4, 541.5]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [4038.4, 1177.1, 308.7, 1.4, 595.1]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: 10
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 9.92
    host_gib: 7.7
    transfer_seconds: 5.03
    gflop_per_image: 22107
    million_parameters: 691
    timing:
      step with masks, linux: [5924.9, 1353.0, 771.1, 10.0, 750.9]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [6220.7, 1916.4, 787.7, 10.0, 870.1]
      validation with masks, windows: [253.3, 84.4, 1.6, 0.7, 14.3]
      step, linux: [5790.9, 1295.3, 762.2, 10.0, 726.7]
      validation, linux: [247.9, 82.8, 1.5, 5.6, 14.1]
      step, windows: [6086.6, 1858.7, 778.8, 10.0, 845.9]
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
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 8.57
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 4173
    million_parameters: 128
    timing:
      step, linux: [775.3, 235.8, 8.9, 5.0, 54.2]
      validation, linux: [49.4, 11.3, 0.5, 0.0, 6.7]
      step, windows: [977.5, 235.8, 8.9, 5.0, 54.2]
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
    micro_batch_size: 12
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.97
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 468
    million_parameters: 32
    timing:
      step, linux: [296.5, 275.0, 12.1, 13.8, 87.6]
      validation, linux: [3.1, 2.4, 0.5, 0.0, 8.3]
      step, windows: [328.3, 275.0, 12.1, 13.8, 87.6]
      validation, windows: [3.5, 2.4, 0.5, 0.0, 8.3]
  rfdetr_medium:
    micro_batch_size: 9
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.18
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 598
    million_parameters: 34
    timing:
      step, linux: [386.3, 347.4, 13.3, 15.8, 95.4]
      validation, linux: [4.1, 3.0, 0.6, 0.0, 8.6]
      step, windows: [431.6, 347.4, 13.3, 15.8, 95.4]
      validation, windows: [4.7, 3.0, 0.6, 0.0, 8.6]
  rfdetr_large:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.68
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 824
    million_parameters: 34
    timing:
      step, linux: [512.9, 412.8, 14.1, 15.9, 95.3]
      validation, linux: [6.1, 4.3, 0.7, 0.0, 8.6]
      step, windows: [595.3, 412.8, 14.1, 15.9, 95.3]
      validation, windows: [7.1, 4.3, 0.7, 0.0, 8.6]
  rfdetr_seg_nano:
    micro_batch_size: 14
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.56
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing:
      step with masks, linux: [188.9, 195.0, 15.7, 11.9, 107.9]
      validation with masks, linux: [3.1, 2.0, 0.6, 0.0, 8.9]
      step with masks, windows: [207.0, 195.0, 15.7, 11.9, 107.9]
      validation with masks, windows: [3.5, 2.0, 0.6, 0.0, 8.9]
  rfdetr_seg_small:
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.15
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing:
      step with masks, linux: [248.6, 262.9, 16.7, 6.8, 107.6]
      validation with masks, linux: [4.1, 3.0, 0.6, 0.0, 8.9]
      step with masks, windows: [269.0, 262.9, 16.7, 6.8, 107.6]
      validation with masks, windows: [4.5, 3.0, 0.6, 0.0, 8.9]
  rfdetr_seg_medium:
    micro_batch_size: 6
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 9.97
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing:
      step with masks, linux: [420.4, 451.9, 26.4, 13.6, 174.6]
      validation with masks, linux: [5.9, 4.2, 0.7, 0.0, 9.3]
      step with masks, windows: [455.3, 451.9, 26.4, 13.6, 174.6]
      validation with masks, windows: [6.5, 4.2, 0.7, 0.0, 9.3]
  rfdetr_seg_large:
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 8.15
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1293
    million_parameters: 36
    timing:
      step with masks, linux: [524.0, 540.8, 34.6, 15.2, 226.4]
      validation with masks, linux: [7.3, 5.5, 0.7, 0.0, 9.3]
      step with masks, windows: [580.9, 540.8, 34.6, 15.2, 226.4]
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

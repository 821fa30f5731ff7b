# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 22.0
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
    micro_batch_size: 8
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 21.68
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5201
    million_parameters: 111
    timing:
      step with masks, linux: [1849.8, 346.0, 14.7, 0.7, 44.0]
      validation with masks, linux: [72.6, 21.6, 0.9, 0.7, 9.6]
      step with masks, windows: [2133.3, 471.2, 15.6, 0.7, 50.6]
      validation with masks, windows: [72.6, 21.6, 0.9, 0.7, 9.6]
      step, linux: [1689.4, 292.6, 9.0, 0.7, 40.8]
      validation, linux: [67.3, 20.0, 0.9, 5.6, 9.3]
      step, windows: [1972.9, 417.8, 9.9, 0.7, 47.5]
      validation, windows: [67.3, 20.0, 0.9, 5.6, 9.3]
  vitdet_l:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 20.88
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 11396
    million_parameters: 331
    timing:
      step with masks, linux: [3322.9, 680.8, 34.8, 1.0, 181.4]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [3695.7, 1013.2, 40.6, 1.0, 223.5]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3162.1, 627.3, 28.1, 1.0, 172.2]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [3534.8, 959.7, 34.0, 1.0, 214.3]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 19.75
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 20032
    million_parameters: 661
    timing:
      step with masks, linux: [5084.2, 1222.9, 77.6, 1.4, 472.3]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [5380.0, 1786.4, 94.2, 1.4, 591.6]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [4950.2, 1165.2, 68.8, 1.4, 448.2]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [5246.0, 1728.7, 85.3, 1.4, 567.4]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 7
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 21.71
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2383.4, 417.8, 23.3, 1.3, 101.1]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2664.2, 543.4, 25.2, 1.3, 114.5]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [2223.0, 364.4, 17.1, 1.3, 94.9]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2503.8, 489.9, 19.0, 1.3, 108.3]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 16.91
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 12185
    million_parameters: 361
    timing:
      step with masks, linux: [3645.9, 797.6, 47.1, 1.0, 265.5]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4004.4, 1128.7, 54.5, 1.0, 319.0]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [3484.8, 743.9, 40.0, 1.0, 253.2]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [3843.2, 1075.0, 47.4, 1.0, 306.8]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 20.63
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 20821
    million_parameters: 691
    timing:
      step with masks, linux: [5424.5, 1320.0, 87.9, 1.4, 543.1]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [5720.3, 1883.5, 104.4, 1.4, 662.3]
      validation with masks, windows: [253.3, 84.4, 1.6, 0.7, 14.3]
      step, linux: [5290.5, 1262.3, 79.0, 1.4, 518.9]
      validation, linux: [247.9, 82.8, 1.5, 5.6, 14.1]
      step, windows: [5586.3, 1825.8, 95.6, 1.4, 638.2]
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
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 15.95
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 598
    million_parameters: 34
    timing:
      step, linux: [380.9, 345.2, 8.2, 13.1, 58.1]
      validation, linux: [4.1, 3.0, 0.6, 0.0, 8.6]
      step, windows: [426.1, 345.2, 8.2, 13.1, 58.1]
      validation, windows: [4.7, 3.0, 0.6, 0.0, 8.6]
  rfdetr_large:
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 18.65
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 824
    million_parameters: 34
    timing:
      step, linux: [506.5, 409.9, 9.0, 13.1, 58.1]
      validation, linux: [6.1, 4.3, 0.7, 0.0, 8.6]
      step, windows: [588.8, 409.9, 9.0, 13.1, 58.1]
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
    micro_batch_size: 16
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 17.39
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 681
    million_parameters: 34
    timing:
      step with masks, linux: [246.3, 260.4, 10.1, 5.2, 60.1]
      validation with masks, linux: [4.1, 3.0, 0.6, 0.0, 8.9]
      step with masks, windows: [266.7, 260.4, 10.1, 5.2, 60.1]
      validation with masks, windows: [4.5, 3.0, 0.6, 0.0, 8.9]
  rfdetr_seg_medium:
    micro_batch_size: 13
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 20.73
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing:
      step with masks, linux: [413.7, 448.2, 19.2, 12.9, 123.1]
      validation with masks, linux: [5.9, 4.2, 0.7, 0.0, 9.3]
      step with masks, windows: [448.6, 448.2, 19.2, 12.9, 123.1]
      validation with masks, windows: [6.5, 4.2, 0.7, 0.0, 9.3]
  rfdetr_seg_large:
    micro_batch_size: 11
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 21.19
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1293
    million_parameters: 36
    timing:
      step with masks, linux: [510.8, 533.9, 20.2, 11.9, 122.9]
      validation with masks, linux: [7.3, 5.5, 0.7, 0.0, 9.3]
      step with masks, windows: [567.7, 533.9, 20.2, 11.9, 122.9]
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

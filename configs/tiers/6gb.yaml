# Written by tools/tune_presets.py. Predicted for bf16, 80 classes and 100 objects in an image.
# `timing` is in milliseconds on an RTX 3060, as memdet/timing/scaling.py explains.
budget_gib: 4.5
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
    checkpointing: 14
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 4.47
    host_gib: 3.7
    transfer_seconds: 2.4
    gflop_per_image: 12697
    million_parameters: 331
    timing:
      step with masks, linux: [3974.4, 935.0, 410.1, 10.0, 649.6]
      validation with masks, linux: [138.9, 48.9, 1.2, 0.7, 12.0]
      step with masks, windows: [4347.1, 1267.4, 416.0, 10.0, 691.7]
      validation with masks, windows: [138.9, 48.9, 1.2, 0.7, 12.0]
      step, linux: [3813.5, 881.4, 403.5, 10.0, 640.4]
      validation, linux: [133.5, 47.3, 1.2, 5.6, 11.7]
      step, windows: [4186.3, 1213.8, 409.4, 10.0, 682.5]
      validation, windows: [133.5, 47.3, 1.2, 5.6, 11.7]
  vitdet_h:
    micro_batch_size: 1
    checkpointing: 32
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 4.32
    host_gib: 7.4
    transfer_seconds: 4.81
    gflop_per_image: 24267
    million_parameters: 661
    timing:
      step with masks, linux: [6172.8, 1582.9, 744.6, 10.0, 762.5]
      validation with masks, linux: [229.0, 78.8, 1.5, 0.7, 13.6]
      step with masks, windows: [6468.6, 2146.3, 761.1, 10.0, 881.7]
      validation with masks, windows: [229.0, 78.8, 1.5, 0.7, 13.6]
      step, linux: [6038.8, 1525.2, 735.7, 10.0, 738.3]
      validation, linux: [223.6, 77.2, 1.4, 5.6, 13.3]
      step, windows: [6334.5, 2088.7, 752.3, 10.0, 857.5]
      validation, windows: [223.6, 77.2, 1.4, 5.6, 13.3]
  cascade_vitdet_b:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: host
    offload_gradients: false
    reserved_gib: 4.18
    host_gib: 1.1
    transfer_seconds: 0.21
    gflop_per_image: 5989
    million_parameters: 141
    timing:
      step with masks, linux: [2167.3, 517.3, 156.0, 1.4, 425.0]
      validation with masks, linux: [97.0, 27.2, 1.0, 0.7, 10.4]
      step with masks, windows: [2448.1, 642.8, 157.8, 1.4, 438.4]
      validation with masks, windows: [97.0, 27.2, 1.0, 0.7, 10.4]
      step, linux: [2006.8, 463.9, 149.8, 1.4, 418.8]
      validation, linux: [91.6, 25.6, 1.0, 5.6, 10.1]
      step, windows: [2287.7, 589.4, 151.6, 1.4, 432.2]
      validation, windows: [91.6, 25.6, 1.0, 5.6, 10.1]
  cascade_vitdet_l:
    micro_batch_size: 1
    checkpointing: 17
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 4.35
    host_gib: 4.0
    transfer_seconds: 2.63
    gflop_per_image: 13708
    million_parameters: 361
    timing:
      step with masks, linux: [4391.2, 1038.1, 448.8, 10.0, 725.5]
      validation with masks, linux: [163.2, 54.5, 1.3, 0.7, 12.8]
      step with masks, windows: [4749.6, 1369.2, 456.2, 10.0, 779.1]
      validation with masks, windows: [163.2, 54.5, 1.3, 0.7, 12.8]
      step, linux: [4230.0, 984.4, 441.7, 10.0, 713.3]
      validation, linux: [157.9, 52.9, 1.3, 5.6, 12.5]
      step, windows: [4588.4, 1315.5, 449.2, 10.0, 766.8]
      validation, windows: [157.9, 52.9, 1.3, 5.6, 12.5]
  cascade_vitdet_h:
    micro_batch_size: 1
    checkpointing: 33
    optimizer_state: host
    offload_gradients: true
    reserved_gib: 4.45
    host_gib: 7.7
    transfer_seconds: 5.03
    gflop_per_image: 25259
    million_parameters: 691
    timing:
      step with masks, linux: [6609.5, 1688.1, 785.5, 10.0, 853.9]
      validation with masks, linux: [253.3, 84.4, 1.6, 0.7, 14.3]
      step with masks, windows: [6905.3, 2251.6, 802.0, 10.0, 973.1]
      validation with masks, windows: [253.3, 84.4, 1.6, 0.7, 14.3]
      step, linux: [6475.4, 1630.4, 776.6, 10.0, 829.7]
      validation, linux: [247.9, 82.8, 1.5, 5.6, 14.1]
      step, windows: [6771.2, 2193.9, 793.1, 10.0, 949.0]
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
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.44
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 1581
    million_parameters: 31
    timing:
      step, linux: [285.8, 101.1, 6.5, 5.3, 38.5]
      validation, linux: [19.9, 5.4, 0.5, 0.0, 6.7]
      step, windows: [387.7, 101.1, 6.5, 5.3, 38.5]
      validation, windows: [27.6, 5.4, 0.5, 0.0, 6.7]
  yolos_base:
    micro_batch_size: 1
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.31
    host_gib: 0.0
    transfer_seconds: 0.0
    gflop_per_image: 4173
    million_parameters: 128
    timing:
      step, linux: [884.5, 410.3, 30.6, 21.7, 206.1]
      validation, linux: [49.4, 11.3, 0.5, 0.0, 6.7]
      step, windows: [1086.7, 410.3, 30.6, 21.7, 206.1]
      validation, windows: [64.4, 11.3, 0.5, 0.0, 6.7]
  rfdetr_nano:
    micro_batch_size: 7
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.29
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 291
    million_parameters: 30
    timing:
      step, linux: [184.8, 187.6, 15.0, 15.3, 111.6]
      validation, linux: [2.0, 1.4, 0.5, 0.0, 8.1]
      step, windows: [199.8, 187.6, 15.0, 15.3, 111.6]
      validation, windows: [2.2, 1.4, 0.5, 0.0, 8.1]
  rfdetr_small:
    micro_batch_size: 4
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.95
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 468
    million_parameters: 32
    timing:
      step, linux: [301.2, 282.2, 21.5, 20.6, 156.6]
      validation, linux: [3.1, 2.4, 0.5, 0.0, 8.3]
      step, windows: [333.0, 282.2, 21.5, 20.6, 156.6]
      validation, windows: [3.5, 2.4, 0.5, 0.0, 8.3]
  rfdetr_medium:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.64
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 598
    million_parameters: 34
    timing:
      step, linux: [399.0, 357.6, 33.6, 28.9, 244.3]
      validation, linux: [4.1, 3.0, 0.6, 0.0, 8.6]
      step, windows: [444.3, 357.6, 33.6, 28.9, 244.3]
      validation, windows: [4.7, 3.0, 0.6, 0.0, 8.6]
  rfdetr_large:
    micro_batch_size: 3
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.06
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 824
    million_parameters: 34
    timing:
      step, linux: [519.3, 422.7, 34.4, 28.9, 244.3]
      validation, linux: [6.1, 4.3, 0.7, 0.0, 8.6]
      step, windows: [601.7, 422.7, 34.4, 28.9, 244.3]
      validation, windows: [7.1, 4.3, 0.7, 0.0, 8.6]
  rfdetr_seg_nano:
    micro_batch_size: 5
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 4.05
    host_gib: 0.1
    transfer_seconds: 0.02
    gflop_per_image: 418
    million_parameters: 34
    timing:
      step with masks, linux: [198.2, 200.1, 28.8, 29.1, 202.6]
      validation with masks, linux: [3.1, 2.0, 0.6, 0.0, 8.9]
      step with masks, windows: [216.3, 200.1, 28.8, 29.1, 202.6]
      validation with masks, windows: [3.5, 2.0, 0.6, 0.0, 8.9]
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
    timing:
      step with masks, linux: [255.9, 270.7, 43.2, 33.3, 298.0]
      validation with masks, linux: [4.1, 3.0, 0.6, 0.0, 8.9]
      step with masks, windows: [276.3, 270.7, 43.2, 33.3, 298.0]
      validation with masks, windows: [4.5, 3.0, 0.6, 0.0, 8.9]
  rfdetr_seg_medium:
    micro_batch_size: 2
    checkpointing: none
    optimizer_state: fp32
    offload_gradients: false
    reserved_gib: 3.88
    host_gib: 0.1
    transfer_seconds: 0.03
    gflop_per_image: 1020
    million_parameters: 36
    timing:
      step with masks, linux: [431.7, 465.0, 62.6, 50.9, 433.9]
      validation with masks, linux: [5.9, 4.2, 0.7, 0.0, 9.3]
      step with masks, windows: [466.6, 465.0, 62.6, 50.9, 433.9]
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

# A wired U-Net that finds the ink of two digits on a canvas; needs no download
MODEL:
  TYPE: unet
RGRAPH:
  DIM_LIST: [16, 32, 48]
  GROUP_NUM: 8
  SPARSITY: 0.375
  P: 0.2
TRAIN:
  DATASET: digit_scenes
  BATCH_SIZE: 16
OPTIM:
  OPTIMIZER: adamw
  BASE_LR: 0.01
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 6
  LR_PER_STEP: true

# A small dense ViT on 16-pixel images
_BASE_: ../digits/transformer.yaml
TRAIN:
  DATASET: fashion_mnist
  IM_SIZE: 16
  BATCH_SIZE: 128
RGRAPH:
  ENABLED: false

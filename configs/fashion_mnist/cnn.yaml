# A wired 3-layer CNN
_BASE_: ../digits/cnn.yaml
TRAIN:
  DATASET: fashion_mnist
  BATCH_SIZE: 128

# A dense CNN, the teacher of digits/distill
_BASE_: cnn.yaml
TASK: digits-teacher
RGRAPH:
  ENABLED: false

# A wired MLP that learns from a teacher; train digits/teacher first
_BASE_: mlp.yaml
TASK: digits-student
DISTILL:
  TEACHER: runs/digits-teacher

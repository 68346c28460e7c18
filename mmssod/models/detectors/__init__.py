"""The teacher-student wrapper and the state of one training step."""

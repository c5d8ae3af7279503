# Every family, at a size that a CPU can judge.
size: tiny
tasks: 64
test_tasks: 16

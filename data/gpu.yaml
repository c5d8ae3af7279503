# Every family, timed on a GPU; keeps the fastest of each task's schedules.
size: gpu
tasks: 2000
test_tasks: 200
rl_tasks: 200
schedules: [3, 5]
select: fastest

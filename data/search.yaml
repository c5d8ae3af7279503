# Chains and blocks at the sizes where methods differ; each pair is the fastest that search finds on a GPU.
size: large
tasks: 2000
test_tasks: 200
rl_tasks: 200
families: [pointwise, reduction, reduction, softmax, scan, norm, norm, pool, loss, matmul, linear, linear, linear,
           conv, conv, conv, conv, branches, branches, transformer, transformer, transformer, conv_block, conv_block]
half_share: 0.25
backward_share: 0.15
writer: search
select: fastest

# CUDA-Agent: -1 unless correct; 1; 2 if it beats eager by 5%; 3 if it beats torch.compile by 5% too.
preset: cuda_agent

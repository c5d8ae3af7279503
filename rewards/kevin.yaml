# Kevin: correct x (0.3 + speedup).
preset: kevin

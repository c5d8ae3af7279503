"""What runs in the caller's process: each answer's stages, the pool of workers, and what is known of tasks."""

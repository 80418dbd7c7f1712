# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# It needs the NVIDIA Container Toolkit. The learner and the embedder may have the same GPU.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  learner: *gpu
  embedder: *gpu

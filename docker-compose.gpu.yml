# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# It needs the NVIDIA Container Toolkit. The learner and the embedder may have the same GPU.
# cu130 takes a driver for CUDA 13. With an older one, set TORCH_BUILD to an older build, such as cu126.
x-gpu: &gpu
  image: capcritic:${TORCH_BUILD:-cu130}
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  learner: *gpu
  embedder:
    <<: *gpu
    build:
      context: .
      dockerfile: services/Dockerfile
      args: { TORCH_BUILD: "${TORCH_BUILD:-cu130}" }

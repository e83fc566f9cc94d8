# docker compose -f compose.yaml -f compose.gpu.yaml up --build
x-gpu: &gpu
  build:
    target: cuda
    args:
      CUDA_EXTRA: ${CUDA_EXTRA:-cuda13}
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  rnnserve: *gpu
  replica: *gpu

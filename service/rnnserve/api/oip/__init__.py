"""The Open Inference Protocol v2, with the extensions of Triton that its client relies on."""

from rnnserve.api.oip import infer, metadata, repository

routers = [infer.router, metadata.router, repository.router]

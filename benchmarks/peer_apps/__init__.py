"""The code that the peer servers run. It imports only what their environments have."""

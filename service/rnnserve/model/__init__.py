"""The one form that every model takes, and the data that flows through it. No I/O.

Shapes use B sequences, T steps, N steps of a whole batch, I input width, H hidden width, O output width, G gates.
"""

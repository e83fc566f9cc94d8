from rnnserve.formats.loader import assemble, open_model


def read_model(path):
    """As layers, with no backend and none of the checks that `load` runs."""
    return assemble(open_model(path))

import beside


def replicate(module):
    return beside.wrap(module)

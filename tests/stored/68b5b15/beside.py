def wrap(module):
    return module

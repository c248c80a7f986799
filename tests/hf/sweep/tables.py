"""Tables whose keys name several model types at once, separated by spaces."""


def by_type(table):
    return {model_type: value for key, value in table.items() for model_type in key.split()}


def merged_by_type(table):
    """For values that are dicts, so that a model type may be in several rows."""
    merged = {}
    for key, value in table.items():
        for model_type in key.split():
            merged.setdefault(model_type, {}).update(value)
    return merged

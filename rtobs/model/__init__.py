"""The plant and its sensors: from a spec, CasADi or python-control, down to one `Model`."""

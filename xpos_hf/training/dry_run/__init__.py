"""The plan of a run, with its cost estimates and data preview, which is shown before the first step."""

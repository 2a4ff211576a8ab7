"""The ways to go faster that placement alone does not give: which settings of each are worth comparing."""

"""Opening a model wherever it is: on disk, on the hub or at an address."""

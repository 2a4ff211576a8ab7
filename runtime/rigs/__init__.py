"""Where a rig comes from: options, a rig file or detection."""

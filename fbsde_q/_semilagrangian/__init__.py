"""Value iteration on a tensor grid for `solve`: the sweep on the device, its error, and refinement."""

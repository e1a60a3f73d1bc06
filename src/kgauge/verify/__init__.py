"""The one result checker: snapshots of arrays, comparisons on the device, and tolerances."""

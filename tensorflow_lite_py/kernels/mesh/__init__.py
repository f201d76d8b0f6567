"""The kernels on a mesh with explicit axes. Within a device, they run on its back end."""

"""The kernels on a mesh. Within a device, they run on its back end."""

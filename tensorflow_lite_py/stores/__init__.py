"""Tables larger than the device's memory, or the host's."""

"""The clocks that time work on a device, and the gate that holds a stream back for them."""

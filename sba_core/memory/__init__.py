"""Making a frozen UNet fit its device and run fast there."""

"""What every layer uses: the extension, types, options, checks, the device and its tuning."""

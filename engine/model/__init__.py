"""The method: its heads, losses, weights and random draws. Nothing here knows a device."""

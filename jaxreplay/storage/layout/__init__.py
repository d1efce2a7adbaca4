"""How a store's arrays are shaped for a platform. Every layout is right on every platform."""

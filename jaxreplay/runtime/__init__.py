"""Getting JAX and XLA to run code in place, and on the right devices. It knows no replay."""

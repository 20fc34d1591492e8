"""The point mass, and Gymnasium environments and spaces as flat arrays."""

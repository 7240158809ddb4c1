"""The processes of a mesh, and the command that starts them."""

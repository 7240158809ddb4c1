"""Starting and supervising the processes of a mesh on one machine."""

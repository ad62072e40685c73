"""The machines that a run uses: the mesh of devices, the group of hosts, and the settings of the process."""

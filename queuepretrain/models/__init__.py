"""Networks, and the folder that stores one."""

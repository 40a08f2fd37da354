"""Which example each token of a batch belongs to, and the ways to pack and unpack one."""

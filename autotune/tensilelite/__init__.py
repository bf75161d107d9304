"""The bridge to TensileLite: reading solution names, and generating a faster kernel from one."""

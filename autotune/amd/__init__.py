"""The bridges to hipBLASLt and TensileLite."""

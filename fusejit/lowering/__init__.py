"""The loop IR, and the lowering to it, shared by both back ends."""

"""The protocol, stage by stage."""

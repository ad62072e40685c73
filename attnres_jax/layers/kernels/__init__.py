"""The heavy arithmetic of the sublayers, as functions without parameters. Each fast form is beside its plain one."""

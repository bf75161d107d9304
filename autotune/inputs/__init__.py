"""Every file and argument that names work: lists of shapes, logs, and models' configs."""

std = "min"
max_line_length = 100
read_globals = { "Proto", "ProtoField", "Field", "DissectorTable", "base" }
exclude_files = { "**/*.d.lua" }

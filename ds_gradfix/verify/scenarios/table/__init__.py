"""The scenarios for the rows of patches/table/, by topic.

Stock must be wrong in a scenario on just the releases that its row declares. With the plugin, a notice must then warn,
a stop must raise on every rank, and a switch must make the run right. Everywhere else, the plugin must say nothing.
"""

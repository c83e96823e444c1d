"""The published data sets, each in the layouts that it ships in."""

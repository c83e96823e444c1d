"""The .beton file format of ffcv, read and written without ffcv."""

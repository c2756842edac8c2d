"""The VCF Zarr store: layout, chunk codecs, reading and writing."""

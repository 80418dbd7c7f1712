"""The work of `capcritic caption`: captions many photos, and writes each batch as soon as it is done."""

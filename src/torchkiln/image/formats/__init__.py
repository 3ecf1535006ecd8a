"""File formats. These modules deal in bytes and know nothing of projects."""

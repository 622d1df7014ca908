//! Finds and downloads models.

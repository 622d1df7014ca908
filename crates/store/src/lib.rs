//! The expert cache, its read lanes and route traces.

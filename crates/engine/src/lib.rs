//! Runs mixture-of-experts language models larger than memory.

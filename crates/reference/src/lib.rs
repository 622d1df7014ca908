//! A scalar back end, and the conformance suite that holds the others to it.

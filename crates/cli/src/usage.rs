//! Bad usage, which ends the program with status 2.

use std::fmt;

/// A mistake in the arguments that only shows after parsing them.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

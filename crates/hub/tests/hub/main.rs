mod choosing;
mod keeping;
mod mock;
mod transfers;

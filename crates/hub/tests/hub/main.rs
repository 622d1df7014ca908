mod choosing;
mod mock;
mod transfers;

mod disk;
mod streaming;
mod traces;

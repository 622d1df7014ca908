//! The reference must have the behaviours that it is used to demand.

spillway_reference::conformance_tests!(|| Some(spillway_reference::Reference));

//! The GPU back end on whatever adapter there is, which in CI is lavapipe.

mod device;
mod joined;

use std::io::Write;

use spillway_gpu::Gpu;
use spillway_ops::Device;

/// `None` if there is no adapter, except in CI, where a skip would hide the whole back end.
fn gpu() -> Option<Gpu> {
    match Gpu::find(true) {
        Ok(gpu) => Some(gpu),
        Err(error) if std::env::var_os("CI").is_some() => panic!("{error}"),
        Err(_) => None,
    }
}

fn gpu_or_skip(test: &str) -> Option<Gpu> {
    let gpu = gpu();
    if gpu.is_none() {
        let _ = writeln!(std::io::stderr(), "skipped {test}: this machine has no GPU adapter");
    }
    gpu
}

fn is_lavapipe(gpu: &Gpu) -> bool {
    gpu.description().contains("llvmpipe")
}

mod conformance {
    spillway_reference::conformance_tests!(|| Some(super::gpu()?.with_integer_products(false)));
}

/// lavapipe takes minutes to compile these shaders, and its own tests have the same decoders.
mod in_integers_on_hardware {
    spillway_reference::conformance_tests!(
        || Some(super::gpu().filter(|gpu| !super::is_lavapipe(gpu))?.with_integer_products(true)),
        quantized_tolerance = 0.01,
        only = [
            block_products_match_the_reference_in_any_pieces,
            affine_products_match_the_reference_in_any_pieces,
            mixtures_match_the_reference_in_any_pieces,
            other_kinds_of_experts_match_the_reference_in_any_pieces
        ]
    );
}

/// What a discrete card does, with banks so small that matrices and layers span several.
mod staged_in_small_banks {
    spillway_reference::conformance_tests!(
        || super::gpu().map(|gpu| gpu.with_staged_reads().with_bank_limit(BANK_BYTES)),
        quantized_tolerance = 0.01,
        only = [
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached,
            mixtures_match_the_reference_in_any_pieces,
            a_shrunken_file_is_an_error_until_it_is_whole_again,
            a_pass_dropped_after_routing_leaves_no_trace
        ]
    );

    const BANK_BYTES: usize = 200_000;
}

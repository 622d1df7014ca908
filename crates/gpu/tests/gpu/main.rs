//! The GPU back end on whatever adapter there is, which in CI is lavapipe.

mod device;
mod eight_bits;
mod joined;
mod submissions;

use spillway_gpu::Gpu;
use spillway_ops::Device;

fn gpu() -> Gpu {
    Gpu::find(true).expect("this test needs a GPU adapter")
}

fn is_lavapipe(gpu: &Gpu) -> bool {
    gpu.description().contains("llvmpipe")
}

mod conformance {
    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter"]] || super::gpu().like(|it| it.integers = false),
        quantized_tolerance = 0.0
    );
}

mod prefetch {
    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter"]] super::gpu,
        quantized_tolerance = 0.0,
        only = [right_predictions_save_misses_and_none_changes_a_result]
    );
}

mod without_imports {
    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter"]] || super::gpu().like(|it| (it.imports, it.pins) = (false, false)),
        quantized_tolerance = 0.0,
        only = [
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached,
            right_predictions_save_misses_and_none_changes_a_result
        ]
    );
}

/// The tests of quantized products in integers.
macro_rules! on_a_real_card {
    ($name:ident, $variant:expr) => {
        /// lavapipe takes minutes to compile these shaders, and its own tests have the same decoders.
        mod $name {
            spillway_reference::conformance_tests!(
                [#[ignore = "needs a GPU adapter that is not in software"]]
                || $variant(super::Gpu::find(false).expect("this test needs a GPU")),
                quantized_tolerance = 0.01,
                only = [
                    block_products_match_the_reference_in_any_pieces,
                    affine_products_match_the_reference_in_any_pieces,
                    mixtures_match_the_reference_in_any_pieces,
                    other_kinds_of_experts_match_the_reference_in_any_pieces
                ]
            );
        }
    };
}

on_a_real_card!(in_integers_on_a_real_card, |gpu: super::Gpu| gpu.like(|it| it.integers = true));
on_a_real_card!(without_matrices_on_a_real_card, |gpu: super::Gpu| gpu
    .like(|it| (it.integers, it.abilities.matrix_side) = (true, None)));

/// What Apple silicon runs, and so `cargo xtask metal`.
mod as_metal_on_a_real_card {
    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter that is not in software"]]
        || super::Gpu::find(false).expect("this test needs a GPU").as_metal(),
        quantized_tolerance = 0.01
    );
}

/// What a long prompt meets on a slow GPU: every operation is cut into several dispatches.
mod in_short_submissions {
    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter"]]
        || super::gpu().like(|it| it.integers = false).like(|it| it.work_limit = 1 << 18),
        quantized_tolerance = 0.0,
        only = [
            float_products_match_the_reference_in_any_pieces,
            products_in_scratch_match_the_reference_in_any_pieces,
            rows_of_one_call_can_see_each_other,
            products_by_groups_match_the_reference_in_any_pieces,
            sparse_attention_matches_the_reference_in_any_pieces,
            tentative_rows_stay_out_of_the_state
        ]
    );
}

/// What a discrete card does, with banks so small that matrices and layers span several.
mod staged_in_small_banks {
    use spillway_ops::Device;

    spillway_reference::conformance_tests!(
        [#[ignore = "needs a GPU adapter"]]
        || {
            let mut gpu = super::gpu().like(|it| it.imports = false).like(|it| it.bank_bytes = it.bank_bytes.min(BANK_BYTES));
            gpu.set_host_slots(11);
            gpu
        },
        quantized_tolerance = 0.01,
        only = [
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached,
            mixtures_match_the_reference_in_any_pieces,
            a_shrunken_file_is_an_error_until_it_is_whole_again,
            a_pass_dropped_after_routing_leaves_no_trace,
            preloaded_experts_change_nothing,
            right_predictions_save_misses_and_none_changes_a_result
        ]
    );

    const BANK_BYTES: usize = 200_000;
}

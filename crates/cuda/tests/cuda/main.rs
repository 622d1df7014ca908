//! The CUDA back end on the first card. Every test has `cuda` in its path.

#[path = "matrix_units.rs"]
mod cuda_matrix_units;
#[path = "passes.rs"]
mod cuda_passes;
#[path = "share.rs"]
mod cuda_share;

use std::sync::OnceLock;

use spillway_cuda::Cuda;

fn cuda() -> Cuda {
    // One stays open, since making a context takes longer than most tests.
    static FIRST: OnceLock<Cuda> = OnceLock::new();
    let find = || Cuda::find().expect("this test needs an NVIDIA card or the emulated driver");
    FIRST.get_or_init(find);
    find()
}

mod cuda_conformance {
    // Activations are rounded to 8 bits before they meet quantized weights.
    spillway_reference::conformance_tests!(
        [#[ignore = "needs an NVIDIA card or the emulated driver"]] super::cuda,
        quantized_tolerance = 0.01
    );
}

/// Experts come from the host's cache instead of the disk.
mod cuda_with_a_host_cache {
    use spillway_ops::Device;

    spillway_reference::conformance_tests!(
        [#[ignore = "needs an NVIDIA card or the emulated driver"]]
        || {
            let mut cuda = super::cuda();
            cuda.set_host_slots(11);
            cuda
        },
        quantized_tolerance = 0.0,
        only = [
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached,
            a_shrunken_file_is_an_error_until_it_is_whole_again,
            preloaded_experts_change_nothing,
            right_predictions_save_misses_and_none_changes_a_result
        ]
    );
}

mod cuda_with_an_eight_bit_kv_cache {
    use spillway_ops::{Device, KeyValueBits};

    spillway_reference::conformance_tests!(
        [#[ignore = "needs an NVIDIA card or the emulated driver"]]
        || {
            let mut cuda = super::cuda();
            assert!(cuda.set_key_value_bits(KeyValueBits::Eight));
            cuda
        },
        quantized_tolerance = 0.0,
        only = [restored_state_continues_exactly, going_back_forgets_what_came_later]
    );
}

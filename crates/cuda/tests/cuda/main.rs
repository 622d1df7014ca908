//! The CUDA back end on the first card. Without one, each test says that it was skipped.

mod guesses;
mod passes;

use std::io::Write;
use std::sync::OnceLock;

use spillway_cuda::Cuda;

fn cuda() -> Option<Cuda> {
    // One stays open, since making a context takes longer than most tests.
    static FIRST: OnceLock<Option<Cuda>> = OnceLock::new();
    let explain = |error: &_| _ = writeln!(std::io::stderr(), "skipping the card's tests: {error}");
    FIRST.get_or_init(|| Cuda::find().inspect_err(explain).ok()).as_ref()?;
    Some(Cuda::find().unwrap())
}

mod conformance {
    // Activations are rounded to 8 bits before they meet quantized weights.
    spillway_reference::conformance_tests!(super::cuda, quantized_tolerance = 0.01);
}

/// Experts come from the host's cache instead of the disk.
mod with_a_host_cache {
    use spillway_ops::Device;

    spillway_reference::conformance_tests!(
        || {
            let mut cuda = super::cuda()?;
            cuda.set_host_slots(11);
            Some(cuda)
        },
        only = [
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached,
            a_shrunken_file_is_an_error_until_it_is_whole_again,
            preloaded_experts_change_nothing
        ]
    );
}

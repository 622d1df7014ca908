//! The behaviours that every back end must have, as one suite: see [`crate::conformance_tests`].

mod behaviours;
pub mod checks;
mod compression;
mod families;
mod latent;
mod prefetch;
mod rig;
mod rowwise;
mod scales;
mod scenes;
mod token_mixers;
mod weights;

pub use behaviours::*;
pub use compression::*;
pub use families::*;
pub use latent::*;
pub use prefetch::*;
pub use rig::Subject;
pub use scales::*;
pub use weights::{Weights, usual_encodings};

/// Expands to one `#[test]` for each behaviour that a back end must have.
///
/// `factory` is called with no arguments and gives an `impl Device`, or panics. The attributes in
/// brackets go on every test. `quantized_tolerance` is the relative error (root mean square) allowed
/// in one product with a quantized matrix, for back ends that round their activations.
/// `only = [behaviour, ...]` after it repeats some tests for another form of a device.
///
/// ```text
/// conformance_tests!([#[ignore = "needs a GPU adapter"]] gpu, quantized_tolerance = 0.01);
/// ```
#[macro_export]
macro_rules! conformance_tests {
    ([$($attributes:tt)*] $factory:expr, quantized_tolerance = $tolerance:expr) => {
        $crate::conformance_tests!(@all tests [$($attributes)*] $factory, $tolerance);
    };
    ([$($attributes:tt)*] $factory:expr, quantized_tolerance = $tolerance:expr, only = [$($behaviour:ident),*]) => {
        $crate::conformance_tests!(@tests [$($attributes)*] $factory, $tolerance, $($behaviour)*);
    };
    (@all $form:ident $attributes:tt $factory:expr, $tolerance:expr) => {
        $crate::conformance_tests!(@$form $attributes $factory, $tolerance,
            elementwise_operations_match_the_reference_in_any_pieces
            float_products_match_the_reference_in_any_pieces
            block_products_match_the_reference_in_any_pieces
            affine_products_match_the_reference_in_any_pieces
            a_product_may_take_only_the_first_rows
            fp8_products_match_the_reference_in_any_pieces
            fp8_experts_match_the_reference_in_any_pieces
            tensor_scales_match_the_reference_in_any_pieces
            encodings_without_a_decoder_are_refused
            attention_matches_the_reference_in_any_pieces
            long_attention_matches_the_reference_in_any_pieces
            the_delta_rule_matches_the_reference_in_any_pieces
            tentative_rows_stay_out_of_the_state
            real_head_shapes_match_the_reference_in_any_pieces
            mixtures_match_the_reference_in_any_pieces
            rowwise_operations_match_the_reference_in_any_pieces
            products_in_scratch_match_the_reference_in_any_pieces
            windows_and_sinks_match_the_reference_in_any_pieces
            biased_attention_matches_the_reference_in_any_pieces
            rows_of_one_call_can_see_each_other
            sparse_attention_matches_the_reference_in_any_pieces
            pooling_matches_the_reference_in_any_pieces
            pooling_forgets_tentative_tokens
            picks_match_the_reference_in_any_pieces
            latent_attention_matches_the_reference_in_any_pieces
            compressed_latents_match_the_reference_in_any_pieces
            products_by_groups_match_the_reference_in_any_pieces
            convolutions_match_the_reference_in_any_pieces
            other_kinds_of_experts_match_the_reference_in_any_pieces
            other_routers_match_the_reference_in_any_pieces
            mixtures_do_not_depend_on_the_slots_or_on_what_is_cached
            ties_and_nan_logits_follow_router_order
            logits_that_are_all_nan_spoil_only_their_token
            growing_and_shrinking_keeps_state
            restored_state_continues_exactly
            sequences_keep_apart_and_outlive_each_other
            preloaded_experts_change_nothing
            going_back_forgets_what_came_later
            a_shrunken_file_is_an_error_until_it_is_whole_again
            a_shrunken_file_fails_the_load
            a_pass_dropped_after_routing_leaves_no_trace
        );
    };
    (@list [] $factory:expr, $tolerance:expr, $($behaviour:ident)*) => {
        /// Each behaviour with its name, for running them outside a test. One that fails panics.
        pub const BEHAVIOURS: &[(&str, Behaviour)] = &[$((stringify!($behaviour), $behaviour)),*];
    };
    (@tests $attributes:tt $factory:expr, $tolerance:expr, $($behaviour:ident)*) => {
        $($crate::conformance_tests!(@test $attributes $factory, $tolerance, $behaviour);)*
    };
    (@test [$($attributes:tt)*] $factory:expr, $tolerance:expr, $behaviour:ident) => {
        #[test]
        $($attributes)*
        fn $behaviour() {
            let subject = $crate::conformance::Subject::of(|| Box::new(($factory)()), $tolerance);
            $crate::conformance::$behaviour(&subject);
        }
    };
}

pub type Behaviour = fn(&Subject);
conformance_tests!(@all list [] (), ());

mod fixtures;
#[allow(dead_code, reason = "only the folders are planned here")]
#[path = "../../../models/tests/models/lists.rs"]
mod lists;
mod ollama;
mod planning;
#[allow(dead_code, reason = "only the lists use it here")]
#[path = "../../../formats/tests/formats/writers.rs"]
mod writers;

/// The behaviours that hold on every back end, with the attributes of their tests.
macro_rules! on_backend {
    ($backend:ident $attributes:tt) => {
        on_backend!(
            $backend $attributes,
            every_family_matches_its_oracle,
            every_other_form_matches_its_oracle,
            images_give_the_logits_of_transformers,
            logits_do_not_depend_on_the_budget_or_the_threads,
            decoding_gives_the_logits_of_a_fresh_read,
            a_loop_gives_the_same_logits_after_a_pause_and_at_the_smallest_budget,
            a_conversation_reuses_its_history_and_answers_as_a_fresh_read_would,
            a_stopped_prefill_leaves_no_trace,
            checkpoints_and_pauses_inside_a_chunk_change_no_answer,
            drafts_change_no_answer,
            drafts_from_the_context_change_no_answer,
            filled_caches_spare_the_disk_and_change_no_answer,
            a_read_that_fails_is_an_error_until_the_model_is_opened_again
        );
    };
    ($backend:ident $attributes:tt, $($behaviour:ident),*) => {
        $(on_backend!(@test $backend $attributes $behaviour);)*
    };
    (@test $backend:ident [$($attributes:tt)*] $behaviour:ident) => {
        #[test]
        $($attributes)*
        fn $behaviour() {
            crate::exactness::$behaviour(crate::fixtures::require(spillway_engine::Backend::$backend));
        }
    };
}

/// Those that take the emulated CUDA driver too long.
macro_rules! long_on_backend {
    ($backend:ident $attributes:tt) => {
        on_backend!(
            $backend $attributes,
            any_history_of_requests_gives_the_tokens_of_fresh_reads,
            a_batch_gives_each_request_the_answer_that_it_gets_alone
        );
    };
}

mod answers;
mod archive;
#[cfg(target_os = "linux")]
mod changes;
mod context_drafts;
mod conversation;
mod drafts;
mod eight_bits;
mod exactness;
mod idle;
mod images;
mod long_messages;
mod reuse;
mod service;
mod small_files;
#[cfg(feature = "gpu")]
mod submissions;

mod cpu {
    on_backend!(Cpu []);
    long_on_backend!(Cpu []);
}

mod gpu {
    on_backend!(Gpu [#[ignore = "needs a GPU adapter"]]);
    long_on_backend!(Gpu [#[ignore = "needs a GPU adapter"]]);
}

mod cuda {
    on_backend!(Cuda [#[ignore = "needs an NVIDIA card or the emulated driver"]]);

    mod real_card {
        long_on_backend!(Cuda [#[ignore = "needs an NVIDIA card"]]);
    }
}

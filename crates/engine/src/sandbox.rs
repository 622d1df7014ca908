//! The program as its own child, for work that must not harm it.

/// Makes chat templates and schemas run in a child process, where one that takes too much memory,
/// stack or time is an error and cannot harm the program. The self-test of [`crate::Backend::Auto`] then
/// runs in one too, so that a driver which crashes in it is passed over.
///
/// It must be the first statement of `main`, because the child is the program itself. It also sets
/// the global allocator: the system's, with a count.
#[macro_export]
macro_rules! sandbox {
    () => {{
        use $crate::__sandbox::{Allocator, enter};
        #[global_allocator]
        static ALLOCATOR: Allocator = Allocator::new(::std::alloc::System, usize::MAX);
        $crate::__enter_trial();
        enter(&ALLOCATOR)
    }};
}

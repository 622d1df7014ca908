//! The account of a choice.

use std::fmt;

use crate::{Backend, Error};

/// Why [`Backend::Auto`] chose as it did. It is shown as one line.
#[derive(Clone, Debug)]
pub struct Choice {
    chosen: Backend,
    /// What speaks for it, if it is a GPU.
    merit: Option<String>,
    passed_over: Vec<(Backend, String)>,
    is_news: bool,
}

impl Choice {
    /// Whether it is worth telling a user who has not asked: this process has checked a GPU, or one
    /// was passed over for more than its speed.
    pub fn is_news(&self) -> bool {
        self.is_news
    }

    /// The CPU, until something speaks for another.
    pub(crate) fn open() -> Self {
        Self { chosen: Backend::Cpu, merit: None, passed_over: Vec::new(), is_news: false }
    }

    /// `reason` goes on from the hardware's name, as `merit` does in the next.
    pub(crate) fn pass_over(
        &mut self,
        backend: Backend,
        hardware: &str,
        reason: &str,
        is_news: bool,
    ) {
        (self.chosen, self.merit) = (Backend::Cpu, None);
        self.passed_over.push((backend, format!("{hardware} {reason}")));
        self.is_news |= is_news;
    }

    pub(super) fn settle(&mut self, backend: Backend, hardware: &str, merit: &str) {
        self.passed_over.retain(|passed| passed.0 != backend);
        (self.chosen, self.merit) = (backend, Some(format!("{hardware} {merit}")));
    }

    pub(super) fn has_passed_over(&self, backend: Backend) -> bool {
        self.passed_over.iter().any(|passed| passed.0 == backend)
    }

    /// None if there was nothing to choose from.
    pub(super) fn finish(mut self, has_checked: bool) -> Option<Self> {
        self.is_news |= has_checked;
        (!self.reasons().is_empty()).then_some(self)
    }

    /// The CPU's refusal, after the reasons why it came to that.
    pub(super) fn explain(&self, error: Error) -> Error {
        match self.reasons() {
            reasons if reasons.is_empty() => error,
            reasons => error.after(format!("{reasons}. On the CPU, ")),
        }
    }

    fn reasons(&self) -> String {
        let passed_over = self.passed_over.iter().map(|passed| &*passed.1);
        Vec::from_iter(passed_over.chain(self.merit.as_deref())).join("; ")
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Using the {} back end: {}.", self.chosen.name(), self.reasons())
    }
}

//! Warnings about input that was read in a way that its author may not have meant.

/// The warnings that the caller has yet to take.
#[derive(Default)]
pub(super) struct Warnings {
    pending: Vec<String>,
    /// The kinds that [`Self::once`] has given.
    given: Vec<&'static str>,
}

impl Warnings {
    pub(super) fn add(&mut self, warning: String) {
        self.pending.push(warning);
    }

    /// Adds only the first warning of each `kind`, so that a long file does not bury the rest.
    pub(super) fn once(&mut self, kind: &'static str, warning: impl FnOnce() -> String) {
        if !self.given.contains(&kind) {
            self.given.push(kind);
            self.pending.push(warning());
        }
    }

    pub(super) fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.pending)
    }
}

//! Finding the views that may take an event, without trying each.

use sealbus_model::event::has_fields;
use sealbus_model::{MatchIndex, ParsedEvent, View};

/// The most views that are simply all tried, which is then quicker than the index.
const FEW_VIEWS: usize = 8;

/// An index of a run's views, by their places in its list of writers.
#[derive(Default)]
pub(super) struct ViewSelector {
    views: usize,
    /// Each scope's filter. It is empty for few views.
    index: MatchIndex<usize>,
}

impl ViewSelector {
    pub(super) fn new<'a>(views: impl ExactSizeIterator<Item = &'a View>) -> Self {
        let mut selector = Self { views: views.len(), index: MatchIndex::default() };
        for (place, view) in views.enumerate().filter(|_| selector.views > FEW_VIEWS) {
            view.scopes().iter().for_each(|scope| _ = selector.index.insert(scope.filter.as_ref(), place));
        }
        selector
    }

    /// Fills `found` with the views to offer the event, each once. One without fields goes to all, which count it as
    /// withheld.
    pub(super) fn find(&mut self, event: &ParsedEvent<'_>, found: &mut Vec<usize>) {
        found.clear();
        if self.views <= FEW_VIEWS || !has_fields(event.event()) {
            return found.extend(0..self.views);
        }
        self.index.find(event, |place| found.push(*place));
        found.sort_unstable();
        found.dedup();
    }
}
